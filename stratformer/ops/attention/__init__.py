"""The attention op, its unfused steps and its backends."""
