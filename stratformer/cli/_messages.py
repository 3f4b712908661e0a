"""Text for the terminal."""

import os
import shlex
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show warnings as one line each, without the source code that raised them, and above any progress bar."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tqdm.write(f"warning: {message}", file=sys.stderr)
        yield


def shell_words(*words: object) -> str:
    """The words, quoted so that they can be pasted into this system's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([str(word) for word in words])
