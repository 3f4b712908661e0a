"""What the benchmarks' readers share: finding folders, loading arrays safely, and making a cloud of them."""

import json
import re
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stratformer._files import NPY_LOCK
from stratformer.errors import InputError
from stratformer.io import read_cloud
from stratformer.structures.cloud import CHANNELS, PointCloud

_ALLOW_LIST_LOCK = threading.Lock()  # torch keeps one allow-list for the whole process


def existing_root(root: str | Path | None, expected: str) -> Path:
    if root is None:
        raise InputError(f"Give data.root=FOLDER, the folder that holds {expected}.")
    if not Path(root).is_dir():
        raise InputError(f"data.root={root} is not a folder. It should hold {expected}.")
    return Path(root)


def check_split(split: str) -> None:
    if split not in ("train", "val", "test"):
        raise InputError(f"There is no split {split!r}. The choices are train, val and test.")


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    """The entries of a folder, without .DS_Store and its like, in the same order on every system."""
    return sorted((path for path in folder.glob(pattern) if not path.name.startswith(".")), key=lambda path: path.name)


def load_array(path: Path) -> np.ndarray:
    try:  # Mapping the file checks its size against its header before anything is allocated.
        with NPY_LOCK:
            mapped = np.load(path, mmap_mode="r", allow_pickle=False)
        return np.array(mapped)
    except FileNotFoundError:
        raise InputError(f"{path} is missing.") from None
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a plain NumPy array, or is cut short ({error}). Make it again.") from error


def load_records(path: Path, dtype: str, columns: int = 1) -> np.ndarray:
    """[N, columns] from a file without a header."""
    if path.stat().st_size % (np.dtype(dtype).itemsize * columns):
        raise InputError(f"{path} does not hold whole rows of {columns} {np.dtype(dtype)}. Download it again.")
    return np.fromfile(path, dtype).reshape(-1, columns)


@contextmanager
def well_formed(path: Path) -> Iterator[bytes]:
    """Yields the file's bytes, and blames it for whatever goes wrong while they are picked apart."""
    try:
        yield path.read_bytes()
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged or cut short ({error!r}). Download it again.") from error


def expand(ranges: str) -> tuple[int, ...]:
    """The numbers that a text such as "1-3 7" lists."""
    spans = [span.split("-") for span in ranges.split()]
    return tuple(code for span in spans for code in range(int(span[0]), int(span[-1]) + 1))


def load_torch_file(path: Path) -> Any:
    """Load what `torch.save` wrote, on the CPU. Tensors, NumPy numbers and plain containers are all it may hold."""
    with open(path, "rb") as file, numpy_allowed():
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # The unpickler has no error type of its own for junk.
            if refused := re.search(r"GLOBAL (\S+)", str(error)):
                raise InputError(
                    f"{path} names {refused[1]}, and loading that could run code. "
                    "Save the file again with only tensors, arrays and numbers in it."
                ) from error
            raise InputError(f"{path} is not a torch file of tensors, arrays and numbers, or is cut short.") from error


@contextmanager
def numpy_allowed() -> Iterator[None]:
    """Let weights-only loading build numeric arrays and scalars of NumPy 1 and 2. Arrays of objects stay refused."""
    builders = {"_reconstruct": np.zeros(0).__reduce__()[0], "scalar": np.float64().__reduce__()[0]}
    named = [
        (builder, f"numpy.{core}.multiarray.{name}") for name, builder in builders.items() for core in ("core", "_core")
    ]
    allowed: list[Any] = [*named, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}]
    with _ALLOW_LIST_LOCK, torch.serialization.safe_globals(allowed):
        yield


def make_cloud(source: Path, xyz: np.ndarray, colour: np.ndarray | None, **fields: np.ndarray | None) -> PointCloud:
    """A cloud from xyz [N, 3], colour [N, 3] in 0..255, normals [N, 3] and fields [N] or [N, 1], or None."""
    for name, values in (("coordinates", xyz), ("colour", colour)):
        if values is not None and (values.shape != (*xyz.shape[:1], 3) or values.dtype.kind not in "iuf"):
            raise InputError(f"{source}: {name} must be [N, 3] numbers, not {values.dtype} {list(values.shape)}.")
    columns: dict[str, np.ndarray] = {}
    if colour is not None:
        if not ((colour > -0.5) & (colour < 255.5)).all():
            raise InputError(f"{source}: colour runs from {colour.min():g} to {colour.max():g}, outside 0..255.")
        columns.update(zip(CHANNELS, np.rint(colour).astype(np.uint8).T, strict=True))
    for name, values in fields.items():
        if values is not None:
            if values.shape not in ([xyz.shape] if name == "normals" else [(len(xyz),), (len(xyz), 1)]):
                raise InputError(f"{source} has {len(xyz)} points, but its {name} has the shape {list(values.shape)}.")
            columns[name] = values if name == "normals" else values.reshape(-1)
    return PointCloud(xyz, columns, colour_scale=255)


def read_mesh(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """The coordinates and the colour of its vertices, for `make_cloud`."""
    mesh = read_cloud(path)
    return mesh.xyz, mesh.colour() * 255 if mesh.has_colour else None


def read_segments(path: Path) -> np.ndarray:
    """Each vertex's segment, from a file of ScanNet or ScanNet++."""
    with well_formed(path) as text:
        return np.array(json.loads(text)["segIndices"], np.int64)


def paint_objects(segments: np.ndarray, objects: Iterable[tuple[int, Collection[int]]], unlabelled: int) -> np.ndarray:
    """[2, N]: each vertex's code and instance, given the objects' codes and segments. Later objects cover earlier."""
    ids, segment_of_vertex = np.unique(segments, return_inverse=True)
    painted = np.full((len(ids), 2), [unlabelled, -1])
    for number, (code, members) in enumerate(objects):
        painted[np.isin(ids, list(members))] = code, number
    return painted[segment_of_vertex].T


def codes_of(indices: np.ndarray, codes: tuple[int, ...], ignored: int, source: Path) -> np.ndarray:
    """A data set's own codes for training indices, of which negative ones mean `ignored`."""
    wrong = (indices >= len(codes)) | (indices != np.rint(indices))
    if wrong.any():
        raise InputError(f"{source}: the label {indices[wrong][0]:g} is not one of {len(codes)} training indices.")
    return np.array([*codes, ignored])[indices.clip(min=-1).astype(np.int64)]
