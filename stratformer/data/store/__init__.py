"""Prepared copies of scenes."""
