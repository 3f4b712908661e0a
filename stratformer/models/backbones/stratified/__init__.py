"""The Stratified Transformer."""
