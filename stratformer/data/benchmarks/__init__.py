"""Public benchmarks, read as they are downloaded. The `data.dataset.kind` of a config picks one."""
