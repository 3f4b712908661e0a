"""`stratformer cache`: list the prepared copies of training data, and remove those that no input matches."""

import argparse

from tqdm import tqdm

from stratformer.data.store.cache import cache_folder, list_entries
from stratformer.errors import InputError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="stratformer cache",
        description="List the prepared copies of training data. One is stale if its scan has changed or gone.",
    )
    parser.add_argument("folder", nargs="?", metavar="DIR", help="a data.cache_dir (default: the user's cache folder)")
    parser.add_argument("--remove", action="store_true", help="remove the stale copies")
    parser.add_argument("--remove-all", action="store_true", help="remove every copy; no run may be using them")
    options = parser.parse_args(argv)
    folder = cache_folder(options.folder)
    if options.folder and not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that data.cache_dir names.")
    sizes: dict[str, list[int]] = {}
    for entry in list_entries(folder):
        state = entry.state
        if options.remove_all or (options.remove and state == "stale"):
            state = "removed" if entry.remove() else "in use"
        sizes.setdefault(state, []).append(entry.size)
        print(f"{state:<8}{_size(entry.size):>8}  {entry.source}")
    totals = [f"{len(each):,} {state} ({_size(sum(each))})" for state, each in sizes.items()]
    print(f"{folder}: {', '.join(totals) or 'no prepared copies'}")
    if "stale" in sizes:
        print("--remove deletes the stale ones.")
    if "unknown" in sizes:
        print(
            "Unknown copies are from an earlier release, which did not note their scans. --remove-all deletes them too."
        )
    return 0


def _size(size: int) -> str:
    return str(tqdm.format_sizeof(size, "B"))
