"""Scores of models and of labelled files."""
