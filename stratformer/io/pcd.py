"""PCD, the Point Cloud Library's format: ascii and binary, which are streamed, and binary_compressed."""

import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from stratformer.errors import InputError
from stratformer.io import colour, comments, lines, records
from stratformer.io.reader import CloudReader, truncated, warn_of_unlisted_points
from stratformer.io.source import SourceFile
from stratformer.structures.cloud import PointCloud

_TYPES = {"I1", "I2", "I4", "I8", "U1", "U2", "U4", "U8", "F4", "F8"}
_MAX_RECORD_BYTES = 1 << 20
_MAX_LZF_RATIO = 88  # three bytes repeat at most 264
_NO_VIEWPOINT = "0 0 0 1 0 0 0"
_PADDING = " padding "  # PCL calls every run of unused bytes "_"; no real name holds a blank


class PcdReader(comments.CommentedReader):
    def __init__(self, file: SourceFile) -> None:
        super().__init__(file)
        text, self._offset = records.read_header(file, rb"DATA[ \t]+\w+")
        self._header_lines = len(text)
        header = {words[0].upper(): words[1:] for line in text if (words := line.partition("#")[0].split())}
        self._take_comments([line[1:].strip() for line in text if line.startswith("#") and ".PCD v" not in line])
        self.encoding = "".join(header.get("DATA", [])).lower()
        self.width, self.height = _grid_shape(header)
        self.viewpoint = " ".join(header.get("VIEWPOINT", [])) or _NO_VIEWPOINT
        self.num_points = self.width * self.height
        if min(self.width, self.height) > 1:
            self._least_filler_rows = 2
        # Writers differ in whether an ASCII or compressed body holds the padding that the header lists.
        self._dtype, unpadded = _record_dtype(header, padded=True), _record_dtype(header, padded=False)
        self._from_columns(records.columns_of(np.empty(0, unpadded)))
        if self.encoding == "binary":
            records.check_binary_size(file, self._offset, self._dtype, self.num_points)
            if self._goes_on():
                warn_of_unlisted_points(self.path, self.num_points)
        elif self.encoding == "binary_compressed":
            self._columns = self._decompress(unpadded)
        elif self.encoding == "ascii":
            self._check_lines(unpadded)
        else:
            raise InputError(f"DATA must be ascii, binary or binary_compressed, not {self.encoding!r}.")

    def _lines(self) -> Iterator[lines.Line]:
        return lines.body_lines(self.file, self._offset, self._header_lines)

    def _check_lines(self, unpadded: np.dtype) -> None:
        types = {name: self._dtype[name] for name in self._dtype.names or ()}
        if len(next(self._lines(), (0, ""))[1].split()) == sum(math.prod(kind.shape) for kind in types.values()):
            floats = {name: np.dtype(("f8", kind.shape)) for name, kind in types.items() if _PADDING in name}
            unpadded = np.dtype(list((types | floats).items()))  # whatever the padding holds, it fits a float
        body = self._lines()
        self._dtype = lines.checked_types(body, unpadded, self.num_points)
        lines.check_end(body)

    def _decompress(self, unpadded: np.dtype) -> dict[str, np.ndarray]:
        """The compressed body holds one field after another, not one point after another."""
        if not self.num_points:
            return records.columns_of(np.empty(0, unpadded))
        packed_size, size = struct.unpack("<II", self.file.read(self._offset, 8).ljust(8, b"\0"))
        packed = self.file.read(self._offset + 8, packed_size)
        if len(packed) < packed_size:
            raise truncated(f"{packed_size:,} compressed bytes", f"{len(packed):,}")
        dtype = self._dtype if size == self.num_points * self._dtype.itemsize else unpadded
        if size != self.num_points * dtype.itemsize:
            raise truncated(f"{self.num_points:,} points", f"{size // dtype.itemsize:,}")
        data, start, columns = _unpacked(packed, size), 0, {}
        for name in dtype.names or ():
            columns[name] = np.frombuffer(data, dtype[name], self.num_points, start).copy()
            start += columns[name].nbytes
        return columns

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        tables: Iterator[lines.Table]
        if self.encoding == "ascii":
            tables = lines.parse_rows(self._lines(), self._dtype, self.num_points, size)
        elif self.encoding == "binary":
            rows = (records.read_binary(self.file, self._offset, self._dtype, span) for span in self._spans(size))
            tables = map(records.columns_of, rows)
        else:
            tables = ({name: values[span] for name, values in self._columns.items()} for span in self._spans(size))
        for table in tables:
            yield self._from_columns({name: values for name, values in table.items() if _PADDING not in name})

    def _goes_on(self) -> bool:
        rest = range(self._offset + self.num_points * self._dtype.itemsize, self.file.size)
        return self.encoding == "binary" and records.holds_a_record(self.file, rest, self._dtype.itemsize)

    def _extras(self) -> list[str]:
        return ["the grid"] * (self.height > 1) + ["the viewpoint"] * (self.viewpoint != _NO_VIEWPOINT)


def _unpacked(packed: bytes, size: int) -> bytes:
    try:
        import lzf
    except ImportError:
        raise InputError(
            "compressed PCD needs the package python-lzf. Install it with: pip install 'stratformer[lzf]'"
        ) from None
    with suppress(ValueError):
        if size <= _MAX_LZF_RATIO * len(packed) and len(data := lzf.decompress(packed, size) or b"") == size:
            return data
    raise InputError("its compressed data is damaged. Copy or export it again.")


def _grid_shape(header: dict[str, list[str]]) -> tuple[int, int]:
    counts = {key: " ".join(header[key]) for key in ("WIDTH", "HEIGHT", "POINTS") if key in header}
    sizes = {key: records.whole_number(word, key) for key, word in counts.items()}
    if "WIDTH" not in sizes:
        if "POINTS" not in sizes:
            raise InputError("its header has neither WIDTH nor POINTS.")
        return sizes["POINTS"], 1
    width, height = sizes["WIDTH"], sizes.get("HEIGHT", 1)
    if sizes.get("POINTS", width * height) != width * height:
        raise InputError(f"its header gives {sizes['POINTS']:,} POINTS, but WIDTH x HEIGHT is {width * height:,}.")
    return width, height


def _record_dtype(header: dict[str, list[str]], padded: bool) -> np.dtype:
    names = header.get("FIELDS") or header.get("COLUMNS", [])
    sizes, kinds, counts = (
        header.get(key, [default] * len(names)) for key, default in (("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1"))
    )
    if not len(names) == len(sizes) == len(kinds) == len(counts):
        raise InputError("FIELDS, SIZE, TYPE and COUNT in its header must have the same number of entries.")
    records.check_field_count(len(names))
    layout, total = [], 0
    for index, (name, size, kind, word) in enumerate(zip(names, sizes, kinds, counts, strict=True)):
        count = records.whole_number(word, "COUNT")
        if kind.upper() + size not in _TYPES:
            raise InputError(f"field {name!r} has TYPE {kind} and SIZE {size}, which PCD does not know.")
        total += count * int(size)
        if count and (padded or name != "_"):
            label = f"{_PADDING}{index}" if name == "_" else name
            layout.append((label, f"<{kind.lower()}{size}", (count,) if count > 1 else ()))
    if total > _MAX_RECORD_BYTES:
        raise InputError(f"its header gives each point {total:,} bytes, and the limit is 1 MiB. Is COUNT right?")
    records.check_unique(name for name, _, _ in layout)
    return np.dtype(layout)


def write_pcd(stream: BinaryIO, source: CloudReader, chunks: Iterator[PointCloud]) -> None:
    """Writes the binary encoding with packed colour. A PCD source keeps its fields, grid and viewpoint."""
    is_copy = isinstance(source, PcdReader)
    keep_stored = not is_copy and colour.is_finer_than(np.uint8, source.stored_chunks())
    for index, chunk in enumerate(chunks):
        fields = chunk.fields if is_copy else colour.packed(colour.with_depth(chunk, np.uint8, keep_stored))
        numbers = {name: records.numeric(name, values) for name, values in fields.items()}
        columns = records.without_blanks(records.coordinate_columns(chunk, source._xyz_dtype) | numbers)
        if index == 0:
            remarks = "".join(f"# {line}\n" for line in comments.comments_for(source, chunk.no_data))
            stream.write((remarks + _header(columns, source)).encode("utf-8", "surrogateescape"))
        stream.write(records.records_of(columns).tobytes())


def _header(columns: dict[str, np.ndarray], source: CloudReader) -> str:
    template = source if isinstance(source, PcdReader) else None
    entries = {
        "VERSION": "0.7",
        "FIELDS": " ".join(name.replace("#", "_") for name in columns),
        "SIZE": " ".join(str(values.dtype.itemsize) for values in columns.values()),
        "TYPE": " ".join(values.dtype.kind.upper() for values in columns.values()),
        "COUNT": " ".join(str(int(np.prod(values.shape[1:]))) for values in columns.values()),
        "WIDTH": template.width if template else source.num_points,
        "HEIGHT": template.height if template else 1,
        "VIEWPOINT": template.viewpoint if template else _NO_VIEWPOINT,
        "POINTS": source.num_points,
        "DATA": "binary",
    }
    return "".join(f"{key} {value}\n" for key, value in entries.items())
