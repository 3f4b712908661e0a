"""Hydra configs; installed as `stratformer.configs`."""
