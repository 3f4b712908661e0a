"""From a command line to a plain config. Nothing here needs torch."""
