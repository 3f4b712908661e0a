"""What turns a backbone's features into classes and objects."""
