"""Plain data: clouds, batches, levels, attention patterns and positions."""
