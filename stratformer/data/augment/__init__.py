"""Random changes to training points."""
