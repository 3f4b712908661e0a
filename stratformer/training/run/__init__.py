"""From a config to a run and its folder."""
