"""Writes PLY in chunks."""

from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

import numpy as np

from stratformer.errors import InputError
from stratformer.io import colour, comments, lines, records
from stratformer.io.changes import Changes
from stratformer.io.lines import Line
from stratformer.io.ply.reader import BYTE_ORDERS, TYPE_NAMES, PlyReader
from stratformer.io.reader import CloudReader
from stratformer.structures.cloud import Fields, field_key


def write_ply(stream: BinaryIO, source: CloudReader, changes: Changes) -> None:
    """Writes binary little-endian with 8-bit colour, or for a PLY source its own encoding, comments and elements."""
    template = source if isinstance(source, PlyReader) else None
    encoding = template.encoding if template else "binary_little_endian"
    elements = template.elements if template else []
    position = elements.index(template.vertex) if template else 0
    before, after = elements[:position], elements[position + 1 :]
    keep_stored = not template and colour.is_finer_than(np.uint8, source.stored_chunks())
    typed = template.lines_of(template.vertex) if template and encoding == "ascii" else iter(())
    for index, chunk in enumerate(changes.chunks()):
        fields = chunk.fields if template else colour.with_depth(chunk, np.uint8, keep_stored)
        columns = records.coordinate_columns(chunk, source._xyz_dtype) | records.single_columns(fields)
        whole_file = len(chunk) == source.num_points
        columns = {name: _storable(name, v, whole_file) for name, v in records.without_blanks(columns).items()}
        if index == 0:
            header = ["ply", f"format {encoding} 1.0", *(template.comment_lines if template else ())]
            header += [] if template else [f"comment {line}" for line in comments.comments_for(source, chunk.no_data)]
            header += [line for element in before for line in element.header]
            header.append(f"element vertex {source.num_points}")
            header += [f"property {TYPE_NAMES[values.dtype.name]} {name}" for name, values in columns.items()]
            header += [line for element in after for line in element.header]
            stream.write("\n".join([*header, "end_header\n"]).encode("utf-8", "surrogateescape"))
            stream.writelines(template.stored(before) if template else ())
        if template and encoding == "ascii":
            stream.writelines(_ascii_rows(islice(typed, len(chunk)), template, columns, changes))
        else:
            stream.write(records.records_of(columns, BYTE_ORDERS[encoding]).tobytes())
    stream.writelines(template.stored(after) if template else ())


def _ascii_rows(typed: Iterator[Line], source: PlyReader, columns: lines.Table, changes: Changes) -> Iterator[bytes]:
    """Values that have not changed stay as typed, often with more digits than their declared type has."""
    names = Fields({item.name: np.array(at) for at, item in enumerate(source.vertex.properties)})
    places = [
        int(names[name]) if names.spelling(name) and field_key(name) not in changes.keys else None for name in columns
    ]
    new = [
        iter(lines.format_cells(values) if at is None else ())
        for at, values in zip(places, columns.values(), strict=True)
    ]
    for _, line in typed:
        words = line.split()
        row = [next(cells) if at is None else words[at] for at, cells in zip(places, new, strict=True)]
        yield (" ".join(row) + "\n").encode("latin-1")


def _storable(name: str, values: np.ndarray, whole_file: bool) -> np.ndarray:
    """PLY has no 64-bit integers. Only a chunk that is the whole file can show that 32 bits are enough."""
    values = records.numeric(name, values)
    if values.dtype.name in TYPE_NAMES:
        return values
    for dtype in (np.int32, np.uint32, np.float64) if whole_file else (np.float64,):
        if records.fits(values, dtype):
            return values.astype(dtype)
    raise InputError(f"field {name!r} holds integers too large for PLY. Write .las, .pcd or .npz.")
