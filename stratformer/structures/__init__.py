"""Plain data: clouds, batches, the level hierarchy, attention patterns and positions."""
