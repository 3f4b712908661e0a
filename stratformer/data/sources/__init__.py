"""Where scenes come from: a folder of files, or a public benchmark as it is downloaded."""
