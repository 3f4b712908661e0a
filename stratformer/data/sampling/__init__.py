"""Which points form a crop, and which crops a batch."""
