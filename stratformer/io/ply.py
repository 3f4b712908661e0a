"""PLY: ASCII and both byte orders. Binary vertices are streamed; faces and other elements are copied, not decoded."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from stratformer.errors import InputError
from stratformer.io import records
from stratformer.io.reader import CloudReader, truncated, warn_of_unlisted_points
from stratformer.structures.cloud import PointCloud

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPE_NAMES = {
    "int8": "char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "ushort",
    "int32": "int",
    "uint32": "uint",
    "float32": "float",
    "float64": "double",
}
_DTYPES = {word: dtype for dtype, name in _TYPE_NAMES.items() for word in (dtype, name)} | {
    "int64": "int64",
    "uint64": "uint64",
}


class _Property(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None = None  # set for lists


@dataclass
class _Element:
    name: str
    count: int
    header: list[str]
    properties: list[_Property] = field(default_factory=list)
    span: range = range(0)  # its bytes in a binary file
    text: bytes = b""  # its lines in an ASCII file


class PlyReader(CloudReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        lines, offset = records.read_header(path, rb"end_header")
        self.encoding, self.comments, self.elements = _parse_header(lines)
        self.vertex = _vertex_element(self.elements)
        self.num_points = self.vertex.count
        self._dtype = np.dtype([(item.name, item.dtype) for item in self.vertex.properties])
        self._from_columns(records.columns_of(np.empty(0, self._dtype)))
        if self.encoding == "ascii":
            self._read_ascii(records.body_lines(path, offset, len(lines)))
        else:
            self._locate_elements(offset)

    def _read_ascii(self, lines: Iterator[tuple[int, str]]) -> None:
        for element in self.elements:
            if element is self.vertex:
                self._columns = records.parse_ascii(lines, self._dtype, element.count)
            elif element.properties:
                element.text = _ascii_element(lines, element)
        records.check_end(lines)

    def _locate_elements(self, offset: int) -> None:
        with self.path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for element in self.elements:
                if element is self.vertex:
                    records.check_binary_size(self.path, offset, self._dtype, element.count)
                element.span = range(offset, _binary_end(data, offset, element))
                offset = element.span.stop
            if len(data) - offset >= self._dtype.itemsize:
                warn_of_unlisted_points(self.path, self.num_points)

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        for rows in self._spans(size):
            if self.encoding == "ascii":
                columns = {name: values[rows] for name, values in self._columns.items()}
            else:
                columns = records.columns_of(records.read_binary(self.path, self.vertex.span.start, self._dtype, rows))
            yield self._from_columns(columns)

    def _extras(self) -> list[str]:
        return [f"the {item.name} element" for item in self.elements if item is not self.vertex and item.count]


def _parse_header(lines: list[str]) -> tuple[str, list[str], list[_Element]]:
    """The encoding, the comment lines and the elements."""
    first, *rest = filter(None, lines)
    if first.lower() != "ply":
        raise InputError("it does not start with 'ply', so it is not a PLY file.")
    encoding, comments = "", []
    elements: list[_Element] = []
    for line in rest[:-1]:
        keyword, *words = line.split()
        if keyword in ("comment", "obj_info"):
            comments.append(line)
        elif keyword == "format" and words and words[0] in _BYTE_ORDERS and not encoding:
            encoding = words[0]
        elif keyword == "element" and len(words) == 2:
            elements.append(_Element(words[0], records.whole_number(words[1], f"the {words[0]} count"), [line]))
        elif keyword == "property" and encoding and elements:
            elements[-1].properties.append(_parse_property(words, _BYTE_ORDERS[encoding]))
            elements[-1].header.append(line)
        else:
            raise InputError(f"the header line {line[:80]!r} is not valid PLY.")
    return encoding, comments, elements


def _parse_property(words: list[str], byte_order: str) -> _Property:
    def dtype(word: str) -> np.dtype:
        return np.dtype(_DTYPES[word]).newbyteorder(byte_order)  # type: ignore[arg-type]

    if len(words) >= 2 and words[0] in _DTYPES:
        return _Property(" ".join(words[1:]), dtype(words[0]))
    if len(words) == 4 and words[0] == "list" and "int" in _DTYPES.get(words[1], "") and words[2] in _DTYPES:
        return _Property(words[3], dtype(words[2]), dtype(words[1]))
    raise InputError(f"the header line 'property {' '.join(words)[:80]}' is not valid PLY.")


def _vertex_element(elements: list[_Element]) -> _Element:
    found = [element for element in elements if element.name.lower() == "vertex"]
    if len(found) != 1:
        raise InputError(f"it needs one vertex element, but has {len(found)}.")
    records.check_unique(item.name for item in found[0].properties)
    for item in found[0].properties:
        if item.length_dtype is not None:
            raise InputError(f"its vertices carry the list {item.name!r}. Export it without that property.")
    return found[0]


def _ascii_element(lines: Iterator[tuple[int, str]], element: _Element) -> bytes:
    rows = [line for _, line in islice(lines, min(element.count, 2**62))]
    if len(rows) < element.count or (rows and not _is_complete(rows[-1].split(), element)):
        raise truncated(f"{element.count:,} rows of {element.name!r}", "fewer")
    return "".join(row + "\n" for row in rows).encode("latin-1")


def _is_complete(words: list[str], element: _Element) -> bool:
    used = 0
    for item in element.properties:
        if item.length_dtype is not None and used < len(words):
            used += records.whole_number(words[used], f"the length of {item.name!r}")
        used += 1
    return used <= len(words)


def _binary_end(data: mmap.mmap, start: int, element: _Element) -> int:
    """Where an element ends. Rows with lists have no fixed size, though they mostly all have the same."""
    if not element.count or not element.properties:
        return start
    first_end, length_bytes = _walk_row(data, start, element)
    size = first_end - start
    end = start + size * element.count
    if end <= len(data) and all(data[at:end:size] == data[at : at + 1] * element.count for at in length_bytes):
        return end
    end = start
    for _ in range(element.count):
        end, _lengths = _walk_row(data, end, element)
    return end


def _walk_row(data: mmap.mmap, position: int, element: _Element) -> tuple[int, list[int]]:
    """The end of the row at `position`, and the positions of the bytes that give its list lengths."""
    length_bytes: list[int] = []
    for item in element.properties:
        length = 1
        if item.length_dtype is not None:
            stop = position + item.length_dtype.itemsize
            length = int.from_bytes(data[position:stop], "big" if item.length_dtype.str[0] == ">" else "little")
            length_bytes += range(position, stop)
            position = stop
        position += length * item.dtype.itemsize
    if position > len(data):
        raise truncated(f"{element.count:,} rows of {element.name!r}", "fewer")
    return position, length_bytes


def write_ply(stream: BinaryIO, source: CloudReader, chunks: Iterator[PointCloud]) -> None:
    """Writes binary little-endian, or for a PLY source its own encoding, comments and other elements."""
    template = source if isinstance(source, PlyReader) else None
    encoding = template.encoding if template else "binary_little_endian"
    elements = template.elements if template else []
    position = elements.index(template.vertex) if template else 0
    before, after = elements[:position], elements[position + 1 :]
    for index, chunk in enumerate(chunks):
        columns = _vertex_columns(chunk, source)
        if index == 0:
            header = ["ply", f"format {encoding} 1.0", *(template.comments if template else [])]
            header += [line for element in before for line in element.header]
            header.append(f"element vertex {source.num_points}")
            header += [f"property {_TYPE_NAMES[values.dtype.name]} {name}" for name, values in columns.items()]
            header += [line for element in after for line in element.header]
            stream.write("\n".join([*header, "end_header\n"]).encode("utf-8", "surrogateescape"))
            _copy_elements(stream, source.path, before)
        if encoding == "ascii":
            stream.writelines(records.format_rows(columns))
        else:
            stream.write(records.records_of(columns, _BYTE_ORDERS[encoding]).tobytes())
    _copy_elements(stream, source.path, after)


def _vertex_columns(chunk: PointCloud, source: CloudReader) -> dict[str, np.ndarray]:
    fields = dict(chunk.fields) if isinstance(source, PlyReader) else records.with_colour_channels(chunk)
    columns = records.coordinate_columns(chunk, source._xyz_dtype) | records.single_columns(fields)
    whole_file = len(chunk) == source.num_points
    return {name: _storable(name, values, whole_file) for name, values in records.without_blanks(columns).items()}


def _storable(name: str, values: np.ndarray, whole_file: bool) -> np.ndarray:
    """PLY has no 64-bit integers. Only a chunk that is the whole file can show that 32 bits are enough."""
    values = records.numeric(name, values)
    if values.dtype.name in _TYPE_NAMES:
        return values
    for dtype in (np.int32, np.uint32, np.float64) if whole_file else (np.float64,):
        if records.fits(values, dtype):
            return values.astype(dtype)
    raise InputError(f"field {name!r} holds integers too large for PLY. Write .las, .pcd or .npz.")


def _copy_elements(stream: BinaryIO, path: Path, elements: list[_Element]) -> None:
    for element in elements:
        stream.write(element.text)
        records.copy_bytes(stream, path, element.span)
