"""From bytes to lines."""

import re
from collections.abc import Iterator

from stratformer.errors import InputError
from stratformer.io.lines import line_blocks
from stratformer.io.source import SourceFile

_NARROW, _WIDE = ["utf_8", "cp1252", "latin_1"], ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_PAGE, _ENOUGH = 1 << 12, 1 << 20
_OPEN_QUOTE = re.compile(r'(?:^|[,;|\t]) *"(?:[^"]|"")*\Z')
_BETWEEN_NUMBERS = re.compile(r"[0-9][,;|\t] *-?[0-9]")
_MAX_CELL_LINES = 100


def encoding_of(file: SourceFile) -> str:
    """charset-normalizer's verdict on the whole file, less its pages of plain ASCII, which would only fill memory."""
    from charset_normalizer import from_bytes

    telling = bytearray()
    with file.stream() as stream:
        while (page := stream.read(_PAGE)) and not (len(telling) > _ENOUGH and telling[-1] < 128):
            if not telling or not page.isascii():
                telling += page
    # Columns of numbers are neither tidy prose nor a language, so those two tests are off. Digits in UTF-16 have a 0.
    candidates = _WIDE if 0 in telling else _NARROW
    match = from_bytes(bytes(telling), cp_isolation=candidates, threshold=100, language_threshold=2).best()
    if match is None:
        raise InputError("it holds binary data, not text. Is its extension right?")
    return "utf_8_sig" if match.encoding == "utf_8" and match.bom else match.encoding


def row_blocks(file: SourceFile, encoding: str) -> Iterator[tuple[int, list[str]]]:
    """As `line_blocks`, but a quoted cell may span lines. The row is then one entry, and empty ones keep the count."""
    rest: list[str] = []
    first = 1
    for _, block in line_blocks(file, encoding):
        lines = rest + block
        ready = max(len(lines) - _MAX_CELL_LINES, 0)
        yield first, _joined(lines, ready)
        first, rest = first + ready, lines[ready:]
    yield first, _joined(rest, len(rest))


def _joined(lines: list[str], count: int) -> list[str]:
    for start in [index for index in range(count) if '"' in lines[index]]:
        if lines[start].count('"') % 2 and _OPEN_QUOTE.search(lines[start]):
            following = range(start + 1, min(start + _MAX_CELL_LINES, len(lines)))
            end = next((index for index in following if lines[index].count('"') % 2), start)
            inside = "".join(lines[start + 1 : end + 1]).partition('"')[0]
            if len(_BETWEEN_NUMBERS.findall(inside)) < 2:  # or else a stray quote would swallow points
                lines[start : end + 1] = ["".join(lines[start : end + 1]), *[""] * (end - start)]
    return lines[:count]


def content(line: str) -> str:
    """The line without its end, or nothing if it holds only blanks and separators."""
    return line.strip(" \r\n\x1a\ufeff") if line.strip(' \t\r\n,;|"\x1a\ufeff\u00a0') else ""
