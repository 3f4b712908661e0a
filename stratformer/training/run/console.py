"""What a run prints: stratformer's own messages, once, without Lightning's notices."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

PACKAGE_LOG = logging.getLogger("stratformer")

_SHOWN = ("stratformer", "hydra._internal.core_plugins", "hydra_plugins")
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
    levels = dict.fromkeys(_SHOWN, logging.INFO) | dict.fromkeys(
        ("lightning.pytorch", "lightning.fabric"), logging.WARNING
    )
    with warnings.catch_warnings(), ExitStack() as restore:
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for name, level in levels.items():
            logger = logging.getLogger(name)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        for logger in map(logging.getLogger, _SHOWN):
            if not logger.handlers:
                logger.addHandler(handler)
                restore.callback(logger.removeHandler, handler)
        yield handler
