"""Dispatch to a subcommand, and turn the user's mistakes into short messages."""

import difflib
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from stratformer import __version__
from stratformer.errors import InputError

# Subcommand: (module, summary). Modules are imported on use, so that no command pays for another's libraries.
_COMMANDS = {
    "inspect": ("inspect", "report on a folder of scans and write an experiment for it"),
    "train": ("train", "train a model"),
    "evaluate": ("evaluate", "score a checkpoint on a labelled split"),
    "predict": ("predict", "label point-cloud files"),
    "status": ("status", "say what is finished in an output folder of predict"),
    "score": ("score", "score files that already hold predictions"),
    "view": ("view", "write an HTML page that shows a point cloud"),
    "info": ("info", "say what a checkpoint needs and how it was made"),
    "export": ("export", "copy a checkpoint without its training state"),
    "import": ("import_", "convert weights released by other authors"),
    "cache": ("cache", "list prepared copies of training data, and remove stale ones"),
    "doctor": ("doctor", "say which attention backends are usable, and why not"),
}
_DEBUG_SWITCH = "STRATFORMER_TRACEBACK"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (default: the process's own) and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    _tolerate_any_character()
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_usage(), file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    if arguments[0] == "--version":
        print(f"stratformer {__version__}")
        return 0
    try:
        return _dispatch(arguments[0], arguments[1:])
    except (InputError, OSError) as error:
        if os.environ.get(_DEBUG_SWITCH, "0") != "0":
            raise
        print(f"error: {_message(error)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def _dispatch(command: str, arguments: list[str]) -> int:
    if command not in _COMMANDS:
        near = difflib.get_close_matches(command, _COMMANDS, n=1)
        hint = f"Did you mean '{near[0]}'?" if near else f"The commands are {', '.join(_COMMANDS)}."
        raise InputError(f"There is no command '{command}'. {hint}")
    from tqdm import tqdm  # here, so that --help starts at once

    if "--allow-import" in arguments:  # The classes that a checkpoint names may lie in the working folder.
        sys.path.append(os.getcwd())
    with warnings.catch_warnings():  # One line each, without the source code, and above any progress bar.
        warnings.showwarning = lambda message, *_, **__: tqdm.write(f"warning: {message}", file=sys.stderr)
        return int(importlib.import_module(f"stratformer.cli.{_COMMANDS[command][0]}").main(arguments))


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in _COMMANDS.items())
    return (
        "usage: stratformer COMMAND [ARGUMENTS]\n\n"
        f"Segment point clouds with transformers on padding-free sparse attention.\n\ncommands:\n{commands}\n\n"
        "`stratformer COMMAND --help` describes a command, and `stratformer train experiment=demo` needs no data.\n"
        f"Set {_DEBUG_SWITCH}=1 to see where an error message comes from."
    )


def _message(error: Exception) -> str:
    """Return the error's own text: torch re-raises a loader worker's error with the whole traceback as its message."""
    text = str(error)
    if "Original Traceback" not in text:
        return text
    return text.rpartition(f"{type(error).__name__}: ")[2].strip()


def _tolerate_any_character() -> None:
    """Keep a file or class name that the console's encoding lacks from ending a command."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
