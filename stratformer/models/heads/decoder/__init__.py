"""The query decoder: B scenes with Q queries each, of width D, read N points without padding."""
