"""What `stratformer inspect` does: summarise each file, draw conclusions for the folder, and write an experiment."""
