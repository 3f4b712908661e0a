"""Predictions in the form that the benchmark servers and scripts of ScanNet and SemanticKITTI read."""

import glob
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from stratformer._files import atomic_path, write_text
from stratformer.data.classes import ClassMap
from stratformer.errors import InputError
from stratformer.inference.tiles.voting import Segmentation

_UNLABELLED = 0
_MASKS = "pred_mask"


def write_kitti_submission(folder: str | Path, name: str, segmentation: Segmentation, classes: ClassMap) -> None:
    """Write a scan's `sequences/NN/predictions/NNNNNN.label`: per point the raw id, and above it the instance."""
    codes = np.where(segmentation.labels < 0, _UNLABELLED, classes.decode(segmentation.labels))
    ids = np.zeros_like(codes) if segmentation.instances is None else segmentation.instances + 1
    if max(codes.max(initial=0), ids.max(initial=0)) >= 2**16:
        raise InputError(f"The codes or instances of '{name}' do not fit SemanticKITTI's 16 bits.")
    with atomic_path(Path(folder, _kitti_path(name))) as temporary:
        temporary.write_bytes((codes | ids << 16).astype("<u4").tobytes())


def zip_kitti_submission(folder: Path, names: Sequence[str]) -> None:
    """Pack these scans as `folder`.zip. The server wants an entry for each folder too."""
    files = [_kitti_path(name) for name in names]
    with (
        atomic_path(folder.with_suffix(".zip")) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as upload,
    ):
        for entry in sorted({entry for file in files for entry in (file, *file.parents[:-1])}):
            upload.write(folder / entry, entry)


def _kitti_path(name: str) -> Path:
    if not (found := re.fullmatch(r"(\d\d)[/_](\d{6})", name)):
        raise InputError(f"A SemanticKITTI submission cannot hold the scene '{name}': names look like 08/000123.")
    return Path("sequences", found[1], "predictions", f"{found[2]}.label")


def write_scannet_submission(folder: str | Path, name: str, segmentation: Segmentation, classes: ClassMap) -> None:
    """Write a scan's part of `folder`/semantic and, for an instance model, of `folder`/instance.

    Each of the two is the root of one upload. Lines follow the mesh's vertices, and ids are the data set's own.
    """
    if any(character.isspace() for character in name):
        raise InputError(f"A submission cannot hold the scene '{name}': its paths must have no spaces. Rename it.")
    codes = np.where(segmentation.labels < 0, _UNLABELLED, classes.decode(segmentation.labels))
    write_text(Path(folder, "semantic", f"{name}.txt"), "".join(f"{code}\n" for code in codes.tolist()))
    _write_instances(Path(folder, "instance"), name, segmentation, classes)


def _write_instances(root: Path, name: str, segmentation: Segmentation, classes: ClassMap) -> None:
    """One line and one mask file per prediction. The list comes last, so that it never names a missing mask."""
    masks, mask_classes, scores = segmentation.masks, segmentation.mask_classes, segmentation.mask_scores
    listing = root / f"{name}.txt"
    for stale in [listing, *root.glob(f"{_MASKS}/{glob.escape(name)}/*.txt")]:
        stale.unlink(missing_ok=True)
    if masks is None or mask_classes is None or scores is None:
        return
    lines = []
    for number, (code, score) in enumerate(zip(classes.decode(mask_classes).tolist(), scores.tolist(), strict=True)):
        path = f"{_MASKS}/{name}/{number}.txt"
        with atomic_path(root / path) as partial:
            partial.write_bytes(np.where(masks[[number]].toarray()[0], b"1\n", b"0\n").tobytes())
        lines.append(f"{path} {code} {score!r}\n")  # all digits: rounding would make ties, which change AP
    write_text(listing, "".join(lines))
