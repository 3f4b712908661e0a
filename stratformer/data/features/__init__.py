"""What the network is told about each point."""
