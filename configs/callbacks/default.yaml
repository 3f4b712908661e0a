# Further Lightning callbacks, as NAME: {_target_: ...}. Validation, checkpoints and progress are always on.
{}
