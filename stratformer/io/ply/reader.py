"""Reads PLY. Vertices are streamed; faces and other elements are copied, not decoded."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from stratformer.errors import InputError
from stratformer.io import comments, lines, records
from stratformer.io.lines import Line
from stratformer.io.reader import truncated, warn_of_unlisted_points
from stratformer.io.source import SourceFile
from stratformer.structures.cloud import PointCloud

BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
TYPE_NAMES = {
    "int8": "char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "ushort",
    "int32": "int",
    "uint32": "uint",
    "float32": "float",
    "float64": "double",
}
_DTYPES = {word: dtype for dtype, name in TYPE_NAMES.items() for word in (dtype, name)}
_DTYPES |= {"int64": "int64", "uint64": "uint64"}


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
    span: range = range(0)  # its bytes, or in an ASCII file its lines


class PlyReader(comments.CommentedReader):
    def __init__(self, file: SourceFile) -> None:
        super().__init__(file)
        header, self._offset = records.read_header(file, rb"end_header")
        self._header_lines = len(header)
        self.encoding, self.comment_lines, self.elements = _parse_header(header)
        self._take_comments(["".join(line.split(maxsplit=1)[1:]) for line in self.comment_lines])
        self.vertex = _vertex_element(self.elements)
        self.num_points = self.vertex.count
        self._dtype = np.dtype([(item.name, item.dtype) for item in self.vertex.properties])
        self._from_columns(records.columns_of(np.empty(0, self._dtype)))
        if any(element.name == "face" and element.count for element in self.elements):
            self._least_filler_rows = np.inf  # any number of faces may meet at the origin
        if self.encoding == "ascii":
            self._check_lines()
        else:
            self._locate_elements()

    def _check_lines(self) -> None:
        body, start = lines.body_lines(self.file, self._offset, self._header_lines), 0
        for element in self.elements:
            element.span = range(start, start + element.count * bool(element.properties))
            start = element.span.stop
            if element is self.vertex:
                self._dtype = lines.checked_types(body, self._dtype, element.count)
            elif element.properties:
                _check_ascii_element(body, element)
        lines.check_end(body)

    def lines_of(self, element: _Element) -> Iterator[Line]:
        body = lines.body_lines(self.file, self._offset, self._header_lines)
        return islice(body, element.span.start, element.span.stop)

    def _locate_elements(self) -> None:
        offset = self._offset
        for element in self.elements:
            if element is self.vertex:
                records.check_binary_size(self.file, offset, self._dtype, element.count)
            element.span = range(offset, _binary_end(self.file, offset, element))
            offset = element.span.stop
        if self._goes_on():
            warn_of_unlisted_points(self.path, self.num_points)

    def _goes_on(self) -> bool:
        rest = range(self.elements[-1].span.stop, self.file.size)
        return self.encoding != "ascii" and records.holds_a_record(self.file, rest, self._dtype.itemsize)

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        if self.encoding == "ascii":
            tables = lines.parse_rows(self.lines_of(self.vertex), self._dtype, self.num_points, size)
            return map(self._from_columns, tables)
        rows = (records.read_binary(self.file, self.vertex.span.start, self._dtype, span) for span in self._spans(size))
        return map(self._from_columns, map(records.columns_of, rows))

    def stored(self, elements: list[_Element]) -> Iterator[bytes]:
        for element in elements:
            if self.encoding != "ascii":
                yield from self.file.blocks(element.span)
            elif element.span:
                yield from (f"{line}\n".encode("latin-1") for _, line in self.lines_of(element))

    def _extras(self) -> list[str]:
        return [f"the {item.name} element" for item in self.elements if item is not self.vertex and item.count]


def _parse_header(header: list[str]) -> tuple[str, list[str], list[_Element]]:
    """The encoding, the comment lines and the elements."""
    first, *rest = filter(None, header)
    if first.lower() != "ply":
        raise InputError("it does not start with 'ply', so it is not a PLY file.")
    encoding, remarks = "", []
    elements: list[_Element] = []
    for line in rest[:-1]:
        keyword, *words = line.split()
        if keyword in ("comment", "obj_info"):
            remarks.append(line)
        elif keyword == "format" and words and words[0] in BYTE_ORDERS and not encoding:
            encoding = words[0]
        elif keyword == "element" and len(words) == 2:
            elements.append(_Element(words[0], records.whole_number(words[1], f"the {words[0]} count"), [line]))
            records.check_field_count(len(elements))
        elif keyword == "property" and encoding and elements:
            elements[-1].properties.append(_parse_property(words, BYTE_ORDERS[encoding]))
            elements[-1].header.append(line)
            records.check_field_count(len(elements[-1].properties))
        else:
            raise InputError(f"the header line {line[:80]!r} is not valid PLY.")
    return encoding, remarks, elements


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


def _check_ascii_element(body: Iterator[Line], element: _Element) -> None:
    last = deque(enumerate(islice(body, min(element.count, 2**62)), 1), maxlen=1)
    if element.count and not (last and last[0][0] == element.count and _is_complete(last[0][1][1].split(), element)):
        raise truncated(f"{element.count:,} rows of {element.name!r}", "fewer")


def _is_complete(words: list[str], element: _Element) -> bool:
    used = 0
    for item in element.properties:
        if item.length_dtype is not None and used < len(words):
            used += records.whole_number(words[used], f"the length of {item.name!r}")
        used += 1
    return used <= len(words)


def _binary_end(file: SourceFile, start: int, element: _Element) -> int:
    """Where an element ends. Rows with lists have no fixed size, though they mostly all have the same."""
    remaining = element.count if element.properties else 0
    if all(item.length_dtype is None for item in element.properties):
        start, remaining = start + remaining * sum(item.dtype.itemsize for item in element.properties), 0
    block = 1 << 16
    while remaining and start < file.size:
        data = file.read(start, block)
        if (first := _walk_row(data, 0, element)) is None:
            if len(data) < block:
                break
            block *= 4  # one row may hold all the triangle strips of a mesh
            continue
        size, length_bytes = first
        count = min(remaining, len(data) // size)
        end = size * count
        if not all(data[at:end:size] == data[at : at + 1] * count for at in length_bytes):
            end = count = 0
            while count < remaining and (row := _walk_row(data, end, element)):
                end, count = row[0], count + 1
        start, remaining = start + end, remaining - count
    if remaining or start > file.size:
        raise truncated(f"{element.count:,} rows of {element.name!r}", "fewer")
    return start


def _walk_row(data: bytes, position: int, element: _Element) -> tuple[int, list[int]] | None:
    """The end of the row at `position` and the positions of the bytes that give its list lengths; None past `data`."""
    length_bytes: list[int] = []
    for item in element.properties:
        length = 1
        if item.length_dtype is not None:
            stop = position + item.length_dtype.itemsize
            length = int.from_bytes(data[position:stop], "big" if item.length_dtype.str[0] == ">" else "little")
            length_bytes += range(position, stop)
            position = stop
        position += length * item.dtype.itemsize
    return (position, length_bytes) if position <= len(data) else None
