"""What a run prints: stratformer's own messages, once, without Lightning's notices."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

PACKAGE_LOG = logging.getLogger("stratformer")

# Advice from Lightning that does not apply to this loop.
_IGNORED_WARNINGS = (
    ".*does not have many workers",
    ".*LeafSpec",
    ".*GPU available but not used",
    ".*The `srun` command is available",
    ".*Consider setting `persistent_workers=True`",
)


@contextmanager
def console() -> Iterator[logging.Handler]:
    """Print the package's log to stderr. Raise the level of the yielded handler to silence a rank."""
    handler = logging.StreamHandler(sys.stderr)
    levels = {"stratformer": logging.INFO, "lightning.pytorch": logging.WARNING, "lightning.fabric": logging.WARNING}
    with warnings.catch_warnings(), ExitStack() as restore:
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for name, level in levels.items():
            logger = logging.getLogger(name)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        PACKAGE_LOG.addHandler(handler)
        restore.callback(PACKAGE_LOG.removeHandler, handler)
        yield handler
