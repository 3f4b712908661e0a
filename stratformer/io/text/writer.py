"""Writes text: a copy of a text file with each cell as typed, or a new file from any cloud."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import BinaryIO

import numpy as np

from stratformer.errors import InputError
from stratformer.io import colour, records
from stratformer.io.changes import Changes
from stratformer.io.lines import format_cells, format_rows, quoted
from stratformer.io.reader import SCAN_POINTS, CloudReader
from stratformer.io.text.cells import Layout
from stratformer.io.text.decoding import content
from stratformer.io.text.reader import TextReader
from stratformer.structures.cloud import Fields, PointCloud

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def write_text(stream: BinaryIO, source: CloudReader, chunks: Iterator[PointCloud], suffix: str) -> None:
    """Writes UTF-8 with decimal points, and a header row unless the columns are those that the extension implies."""
    separator = _SEPARATORS.get(suffix, " ")
    tables = (
        records.coordinate_columns(chunk, np.dtype(np.float64)) | records.single_columns(colour.with_channels(chunk))
        for chunk in chunks
    )
    first = next(tables)
    if suffix == ".pts":
        stream.write(f"{source.num_points}\n".encode())
    if (suffix, *list(first)[3:]) not in ((".xyz",), (".pts",), (".pts", "intensity")) or not source.num_points:
        stream.write(f"{_header(list(first), separator, suffix)}\n".encode("utf-8", "surrogateescape"))
    for columns in chain([first], tables):
        stream.writelines(format_rows(columns, separator))


def _header(names: Sequence[str], separator: str, suffix: str) -> str:
    return "//" * (suffix == ".pts") + separator.join(map(_name, names))


def _name(name: str) -> str:
    return name if re.fullmatch(r"[\w.:-]+", name) else quoted(" ".join(name.splitlines()))


def copy_text(stream: BinaryIO, source: TextReader, changes: Changes, suffix: str) -> None:
    """Keeps every line and cell as typed. New fields follow the last column; a replaced one stays in its own."""
    tables = (records.single_columns(changes.added(chunk)) for chunk in source.stored_chunks(SCAN_POINTS))
    first = next(tables)
    editor = _Editor(source, list(first), changes, suffix)
    new_cells = chain.from_iterable(editor.formatted(table) for table in chain([first], tables))
    # Bytes of a code page are kept, since nothing in a file tells which one it is.
    encoding = "utf_8" if source.encoding.startswith(("utf_8", "utf_16", "utf_32")) else source.encoding
    stream.write("\ufeff".encode() * (source.encoding == "utf_8_sig"))
    if suffix == ".pts" and editor.converts:
        stream.write(f"{source.num_points}\n".encode())
    for number, lines, points in source.guarded(source.blocks()):
        is_point = set(points)
        for index, line in enumerate(lines):
            edited = editor.point(line, next(new_cells)) if index in is_point else editor.other(number + index, line)
            lines[index] = editor.new_header(line) + edited if number + index == source.layout.first_line else edited
        try:
            stream.write("".join(lines).encode(encoding, "surrogateescape"))
        except UnicodeEncodeError as error:
            raise InputError(f"{encoding} has no {error.object[error.start]!r}. Save the source as UTF-8.") from error


class _Editor:
    """Changes single lines. Only a copy under another extension gets another separator."""

    def __init__(self, source: TextReader, added: list[str], changes: Changes, suffix: str) -> None:
        self._source, self._layout, self._suffix = source, source.layout, suffix
        self.converts = source.path.suffix.lower() != suffix
        self._separator = _SEPARATORS.get(suffix, " ") if self.converts else source.layout.separator
        if clashes := set(added) & set(source.xyz_names):
            raise InputError(f"a field may not be called {clashes.pop()!r}, like a coordinate. Rename it.")
        places = Fields({name: np.array(at) for at, name in enumerate(source.names) if name not in source.xyz_names})
        self._replaced = {int(places[name]): index for index, name in enumerate(added) if name in places}
        self._appended = [index for index, name in enumerate(added) if name not in places]
        self._removed = {int(places[name]) for name in changes.remove if name in places} - set(self._replaced)
        self._new_names = [added[index] for index in self._appended]
        self._names = [name for at, name in enumerate(source.names) if at not in self._removed] + self._new_names
        self._only_appends = not (self.converts or self._replaced or self._removed)

    def formatted(self, table: dict[str, np.ndarray]) -> Iterator[Sequence[str]]:
        columns = [format_cells(values) for values in table.values()]
        for index, values in enumerate(table.values()):
            if values.dtype.kind == "f" and self._layout.decimal == ",":
                columns[index] = [self._cell(cell.replace(".", ",")) for cell in columns[index]]
        return zip(*columns, strict=True) if columns else repeat(())

    def _cell(self, text: str) -> str:
        is_plain = text and not re.search(r'[\s"]', text) if self._separator == " " else not re.search('["\r\n]', text)
        return text if is_plain and self._separator not in text else quoted(text)

    def point(self, line: str, new: Sequence[str]) -> str:
        text = line.rstrip("\r\n\x1a")
        end, separator, width = line[len(text) :], self._separator, self._layout.width
        is_tidy = text[-1] != " " if separator == " " else text.count(separator) == width - 1
        if self._only_appends and is_tidy and '"' not in text and "#" not in text and "//" not in text:
            return separator.join([text, *new]) + end
        spans = self._layout.spans(text)[:width]
        if self.converts:
            cells, gaps = list(map(self._cell, self._layout.cells(text))), ["", *[separator] * width]
        else:
            cells = [text[start:stop] for start, stop in spans]
            gaps = [text[before[1] : span[0]] for before, span in zip([(0, 0), *spans], spans, strict=False)]
        kept = [at for at in range(width) if at not in self._removed]
        gaps[kept[0]] = gaps[0]
        parts = [gaps[at] + (new[self._replaced[at]] if at in self._replaced else cells[at]) for at in kept]
        rest = text[spans[-1][1] :]
        if self.converts and not rest.strip(" \t,;|"):
            rest = ""
        return separator.join(["".join(parts), *(new[index] for index in self._appended)]) + rest + end

    def other(self, number: int, line: str) -> str:
        """A header gets the new names. Titles, comments, blank lines and counts stay."""
        text, layout = content(line), self._layout
        if self.converts and self._source.count_in(number, text) is not None:
            return ""
        if number != layout.header_line and not (text and self._source.repeats_header(text)):
            return line
        typed = line.rstrip("\r\n\x1a")
        end = line[len(typed) :]
        if self.converts or self._removed or layout.header != self._source.names:
            return _header(self._names, self._separator, self._suffix) + end
        separator = layout.header_separator
        stop = max(stop for start, stop in Layout(separator).spans(typed) if typed[start:stop].strip(' "'))
        if separator != " " and typed[stop:].strip(f'{separator} "'):  # a remark would become part of the last name
            return _header(self._names, separator, self._suffix) + end
        return separator.join([typed[:stop], *map(_name, self._new_names)]) + typed[stop:] + end

    def new_header(self, first_row: str) -> str:
        """For a file that had none, or its columns would be read as others."""
        if self._layout.header or (self._only_appends and not self._new_names and not self._source.was_named):
            return ""
        end = first_row[len(first_row.rstrip("\r\n")) :] or "\n"
        return _header(self._names, self._separator, self._suffix) + end
