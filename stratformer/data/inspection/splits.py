"""Which files are for training, validation and testing, and whether they are apart."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from stratformer.data.content import SAME_SCAN, shared_points
from stratformer.data.inspection.summary import FileSummary

VAL_SHARE = 0.2
_FOLDERS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}


def split_of(name: str) -> str | None:
    """The split that a file's top folder names."""
    folder, slash, _ = name.partition("/")
    return next((split for split, names in _FOLDERS.items() if slash and folder.lower() in names), None)


def choose_validation(
    counts: Mapping[FileSummary, Counter[int]], earlier: Mapping[str, Sequence[str]]
) -> list[FileSummary]:
    """About a fifth of the files, given their label counts. Those that `earlier` lists stay in their split.

    The others go by their content hash, so that added scans move none of them even where the earlier list is lost.
    """
    listed = {split: set(earlier.get(split) or ()) for split in ("train", "val")}
    patterns = {split: [entry for entry in listed[split] if "*" in entry or "." not in entry] for split in listed}

    def was_in(split: str, name: str) -> bool:
        return name in listed[split] or any(fnmatchcase(name, end) for p in patterns[split] for end in (p, f"{p}/*"))

    val = [file for file in counts if was_in("val", file.name) and not was_in("train", file.name)]
    free = [file for file in counts if not was_in("train", file.name) and not was_in("val", file.name)]
    left = sum((counts[file] for file in counts if file not in val), Counter())
    free.sort(key=lambda file: file.content.digest)
    for file in free:
        wanted = not val or (int(file.content.digest[:8], 16) < VAL_SHARE * 16**8 and len(val) + 1 <= 0.4 * len(counts))
        if wanted and all(left[code] > count for code, count in counts[file].items()):  # Training needs every code.
            val.append(file)
            left -= counts[file]
    return val or (free[:1] if len(counts) > 1 else [])


def overlaps(
    ours: Sequence[FileSummary], theirs: Sequence[FileSummary]
) -> Iterator[tuple[FileSummary, FileSummary, float]]:
    """The pairs that have points in common, with their share of the smaller; 0 if only the ground is the same."""
    sketches = ({file: file.content.sketch for file in files} for files in (ours, theirs))
    shares = {(one, other): share for one, other, count, share in shared_points(*sketches) if count >= 3}
    lows, highs = (np.reshape([getattr(file, end)[:2] for file in ours], (-1, 2)) for end in ("low", "high"))
    for other in (file for file in theirs if file.is_georeferenced):
        common = (np.minimum(highs, other.high[:2]) - np.maximum(lows, other.low[:2])).clip(min=0).prod(axis=1)
        for row in np.flatnonzero(common > 0.05 * (other.high - other.low)[:2].prod()):
            shares.setdefault((ours[int(row)], other), 0.0)
    for (one, other), share in sorted(shares.items(), key=lambda pair: -pair[1]):
        # Tiles may both hold the points exactly on their border, and a fixed camera always sees the same table.
        width = (np.minimum(one.high, other.high) - np.maximum(one.low, other.low))[:2].min()
        if share >= SAME_SCAN or (width > 0 and not (one.shape.from_camera or other.shape.from_camera)):
            yield one, other, share
