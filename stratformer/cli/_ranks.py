"""Until its callers have moved to `stratformer.launch`."""

from stratformer.launch import launched, process_group, run_ranks  # noqa: F401


def launched_rank() -> tuple[int, int]:
    return launched().rank, launched().world_size
