"""From a scene of any size to tiles, and from their votes back to rows."""
