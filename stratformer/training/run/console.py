"""What a run prints: stratformer's own messages, once, without Lightning's notices."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

PACKAGE_LOG = logging.getLogger("stratformer")

_OURS = ("stratformer", "hydra._internal.core_plugins", "hydra_plugins")
_LEVELS = {"lightning.pytorch": logging.WARNING, "lightning.fabric": logging.WARNING}
_LEVELS |= dict.fromkeys((*_OURS, "lightning.pytorch.profilers", "lightning.pytorch.callbacks"), logging.INFO)

# Advice from Lightning and torch that does not apply to this loop.
_IGNORED_WARNINGS = (
    ".*does not have many workers",
    ".*LeafSpec",
    "You have overridden `on_before_batch_transfer`",
    ".*GPU available but not used",
    ".*The `srun` command is available",
    ".*is smaller than the logging interval",
    ".*your dataloader is not resumable",
    "Checkpoint directory .* exists and is not empty",
    r"It is recommended to use `self.log\('(val/|val_iou/|step'|epoch')",
    r"Found \d+ module\(s\) in eval mode",
)


@contextmanager
def console(quiet: bool = False) -> Iterator[None]:
    """Print the log and warnings to stderr, as one line each. A `quiet` rank prints only errors."""
    handler = logging.StreamHandler(sys.stderr)
    with warnings.catch_warnings(), ExitStack() as restore:
        warnings.showwarning = lambda message, *_, **__: PACKAGE_LOG.warning("warning: %s", message)
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for name, level in _LEVELS.items():
            logger = logging.getLogger(name)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR if quiet else level)
            if name in _OURS and not logger.handlers:
                logger.addHandler(handler)
                restore.callback(logger.removeHandler, handler)
        yield
