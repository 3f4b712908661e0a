"""PCD, the Point Cloud Library's format: ascii, binary (streamed) and binary_compressed."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stratformer.errors import InputError
from stratformer.io import lzf, records
from stratformer.io.reader import CloudReader, truncated
from stratformer.structures.cloud import PointCloud

_TYPES = {"I1", "I2", "I4", "I8", "U1", "U2", "U4", "U8", "F4", "F8"}
_MAX_RECORD_BYTES = 1 << 24
_PADDING = " padding "  # PCL calls every run of unused bytes "_"; no real name holds a blank


class PcdReader(CloudReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        lines, self._offset = records.read_header(path, rb"DATA[ \t]+\w+")
        header = {words[0].upper(): words[1:] for line in lines if (words := line.partition("#")[0].split())}
        self.encoding = header["DATA"][0].lower()
        self.width, self.height = _grid_shape(header)
        self.viewpoint = " ".join(header.get("VIEWPOINT", [])) or "0 0 0 1 0 0 0"
        self.num_points = self.width * self.height
        self._dtype = _record_dtype(header, padded=self.encoding == "binary")
        self._from_columns(records.columns_of(np.empty(0, self._dtype)))
        if self.encoding == "binary":
            records.check_binary_size(path, self._offset, self._dtype, self.num_points)
        elif self.encoding == "binary_compressed":
            self._columns = self._decompress()
        elif self.encoding == "ascii":
            body = records.body_lines(path, self._offset, len(lines))
            self._columns = records.parse_ascii(body, self._dtype, self.num_points)
            records.check_end(body)
        else:
            raise InputError(f"DATA must be ascii, binary or binary_compressed, not {self.encoding!r}.")

    def _decompress(self) -> dict[str, np.ndarray]:
        """The compressed body holds one field after another, not one point after another."""
        if not self.num_points:
            return records.columns_of(np.empty(0, self._dtype))
        with self.path.open("rb") as stream:
            stream.seek(self._offset)
            sizes, body = stream.read(8), stream.read()
        packed_size, size = struct.unpack("<II", sizes.ljust(8, b"\0"))
        if len(body) < packed_size:
            raise truncated(f"{packed_size:,} compressed bytes", f"{len(body):,}")
        if size != self.num_points * self._dtype.itemsize:
            raise truncated(f"{self.num_points:,} points", f"{size // self._dtype.itemsize:,}")
        data, start, columns = lzf.decompress(body[:packed_size], size), 0, {}
        for name in self._dtype.names or ():
            columns[name] = np.frombuffer(data, self._dtype[name], self.num_points, start).copy()
            start += columns[name].nbytes
        return columns

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        for rows in self._spans(size):
            if self.encoding == "binary":
                columns = records.columns_of(records.read_binary(self.path, self._offset, self._dtype, rows))
            else:
                columns = {name: values[rows] for name, values in self._columns.items()}
            yield self._from_columns({name: values for name, values in columns.items() if _PADDING not in name})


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
        raise InputError(f"its header gives each point {total:,} bytes. COUNT must be wrong.")
    records.check_unique(name for name, _, _ in layout)
    return np.dtype(layout)


def write_pcd(stream: BinaryIO, source: CloudReader, chunks: Iterator[PointCloud]) -> None:
    """Writes the binary encoding. An organised source keeps its grid and viewpoint."""
    for index, chunk in enumerate(chunks):
        fields = {name: records.numeric(name, values) for name, values in chunk.fields.items()}
        columns = records.without_blanks(records.coordinate_columns(chunk, source._xyz_dtype) | fields)
        if index == 0:
            stream.write(_header(columns, source).encode("utf-8", "surrogateescape"))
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
        "VIEWPOINT": template.viewpoint if template else "0 0 0 1 0 0 0",
        "POINTS": source.num_points,
        "DATA": "binary",
    }
    return "".join(f"{key} {value}\n" for key, value in entries.items())
