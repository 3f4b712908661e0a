"""Text for the terminal."""

import os
import shlex
import subprocess


def shell_words(*words: object) -> str:
    """The words, quoted so that they can be pasted into this system's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([str(word) for word in words])
