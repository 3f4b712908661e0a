"""One folder per backbone: its network, its geometry and the import of its authors' weights."""
