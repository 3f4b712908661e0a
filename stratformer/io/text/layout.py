"""Works out how a text file is written: separator, decimal mark, header row and where the points start."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stratformer.errors import InputError
from stratformer.io.columns import coordinate_names, mentions_axis
from stratformer.io.lines import Line
from stratformer.io.records import check_field_count
from stratformer.io.text.cells import COMMENT, GROUPED, MISSING, SEPARATORS, Layout


def detect_layout(sample: Sequence[Line], given: Sequence[str] | None) -> Layout:
    """The layout of a file, from its first lines and the user's names. Its `width` is 0 if they hold no point."""
    content = [line for line in sample if not COMMENT.match(line[1])]
    for _, text in content:
        check_field_count(max(len(text.split()), *(text.count(mark) + 1 for mark in SEPARATORS[:-1])))
    layout = _detect_marks(content)
    if not any(layout.count_numbers(text) >= 3 for _, text in content):  # every row may start with a mark such as #1
        layout = _detect_marks(content + [line for line in sample if COMMENT.match(line[1]) and len(line[1]) < 4096])
    layout = _with_header(sample, layout)
    if (names := given or layout.header) and (axes := coordinate_names(names)):
        layout = replace(layout, width=len(layout.header or names), axes=tuple(map(names.index, axes)))
    content = [line for line in sample if not layout.is_comment(line[1])]
    if layout.header:
        after = [line for line in content if line[0] > layout.header_line]
        rows = [line for line in after if _is_row(line[1], layout)]
        numbers = (layout.count_numbers(text) for number, text in sample if number > layout.header_line)
        if not rows and (len(after) > 1 or max(numbers, default=0) >= 3):  # damaged, rather than empty
            return replace(layout, width=0)
        layout = replace(layout, first_line=rows[0][0] if rows else sample[-1][0] + 1)
    else:
        rows = [line for line in content if layout.count_numbers(line[1]) >= 3]
        layout = _without_header(content, rows, layout) if rows else replace(layout, width=0)
    cells = [layout.filled_cells(text) for number, text in rows if number >= layout.first_line]
    _check_commas(cells, layout)
    _check_points(cells, layout)
    return layout


def _is_row(text: str, layout: Layout) -> bool:
    """A row of units has words or dashes for x, y and z. A point has digits, however damaged, or gaps."""
    cells = layout.cells(text)
    coordinates = [cells[axis] for axis in layout.axes if axis < len(cells)]
    if layout.count_numbers(text) or any(re.match(r"\W?\d", cell) for cell in coordinates):
        return True
    return layout.has_coordinates(text) and "-" not in coordinates


def _detect_marks(sample: Sequence[Line]) -> Layout:
    """The separator and decimal mark that give the most points, then the fewest words, then the most regular rows."""
    lines = [text for _, text in [*sample[:20], *sample[20:][-100:]]]

    def merit(layout: Layout) -> tuple[int, ...]:
        rows = [layout.filled_cells(line) for line in lines]
        numbers = [sum(layout.number(cell) is not None for cell in cells) for cells in rows]
        empty = sum(cell.lower() in MISSING for cells in rows for cell in cells)
        words = sum(map(len, rows)) - sum(numbers) - empty
        alike = max(Counter(len(layout.cells(line)) for line in lines).values(), default=0)
        grouped = sum(bool(GROUPED[layout.decimal].fullmatch(cell)) for cells in rows for cell in cells)
        return sum(count >= 3 for count in numbers), -words, alike, -empty, -grouped

    return max((Layout(separator, decimal) for separator in SEPARATORS for decimal in ".,"), key=merit)


def _with_header(sample: Sequence[Line], layout: Layout) -> Layout:
    """The last line before the points that names x, y and z. It may be a comment, or use another separator."""
    found = layout
    for index, (number, text) in enumerate(sample):
        if not COMMENT.match(text) and _is_point(text, layout):
            break
        if found.header and found.has_coordinates(text) and not found.is_comment(text):
            break
        bare = re.sub(r"^(#|//|%)*\s*((columns|fields)\s*:\s*)?", "", text, flags=re.IGNORECASE)
        for separator in dict.fromkeys((layout.separator, *SEPARATORS)):
            joined = re.sub(r"(?<!\s)\s+(?=[(\[])", "_", bare) if separator == " " else bare  # "X (m)" is one name
            names = [name or f"column_{at + 1}" for at, name in enumerate(Layout(separator).filled_cells(joined))]
            if (axes := coordinate_names(names)) and _heads_rows(names, text, sample[index + 1 :], layout):
                found = replace(layout, header=tuple(names), header_line=number, header_separator=separator)
                found = replace(found, width=len(names), axes=tuple(map(names.index, axes)))
                break
    return found


def _is_point(text: str, layout: Layout) -> bool:
    """Mostly numbers; a title may hold some too."""
    numbers = layout.count_numbers(text)
    return numbers >= 3 and 3 * numbers > 2 * len(layout.filled_cells(text))


def _heads_rows(names: Sequence[str], text: str, following: Sequence[Line], layout: Layout) -> bool:
    """A comment or title may mention x, y and z in passing; it counts only with a name for each column."""
    widths = (len(layout.filled_cells(row)) for _, row in following if layout.count_numbers(row) >= 3)
    starts_like_header = not COMMENT.match(text) and mentions_axis(names[:1])
    return starts_like_header or len(names) == next(widths, len(names)) or _has_empty_end(names, following, layout)


def _has_empty_end(names: Sequence[str], following: Sequence[Line], layout: Layout) -> bool:
    return any(len(layout.cells(row)) == len(names) and layout.count_numbers(row) >= 3 for _, row in following[:5])


def _without_header(content: Sequence[Line], rows: Sequence[Line], layout: Layout) -> Layout:
    """Everything before the first row of the usual form is a title, unless it could be a damaged point or a header."""
    forms = [(len(layout.filled_cells(text)), layout.number(layout.cells(text)[0]) is None) for _, text in rows]
    usual = Counter(reversed(forms)).most_common(1)[0][0]
    first_line, width = rows[forms.index(usual)][0], usual[0]
    titles = [line for line in content if line[0] < first_line]
    for number, text in titles:
        if 2 * layout.count_numbers(text) > len(layout.filled_cells(text)) > 1:
            raise InputError(
                f"line {number}, {text[:80]!r}, is not like the rows of {width} values that follow it. "
                "Correct it, or start it with # if it is not a point."
            )
    names = layout.filled_cells(titles[-1][1]) if titles else []
    is_header = len(names) == width and (mentions_axis(names) or (layout.separator != " " and width > 3))
    if is_header:
        layout = replace(layout, header=tuple(names), header_line=titles[-1][0], header_separator=layout.separator)
    return replace(layout, width=width, first_line=first_line)


def _check_commas(cells: Sequence[list[str]], layout: Layout) -> None:
    """Refuses a file in which every comma could as well set off thousands."""
    numbers = [cell for row in cells for cell in row if layout.number(cell)]
    marked = [cell for cell in numbers if "," in cell]
    if not marked or any("." in cell for cell in numbers):
        return
    fixed_decimals = layout.separator != "," and all("," in cell for row in cells for cell in row[:3])
    if not fixed_decimals and all(re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", cell) for cell in marked):
        raise InputError(
            f"the comma in {marked[0]!r} may mark decimals or thousands. Save the file with decimal points and "
            "without thousands separators."
        )


def _check_points(cells: Sequence[list[str]], layout: Layout) -> None:
    """A stray comma must not turn the decimal points of the other rows into thousands separators."""
    if layout.decimal != ",":
        return
    doubtful = [cell for row in cells for cell in row if re.fullmatch(r"[+-]?[0-9]{1,3}\.[0-9]{3}", cell)]
    clear = sum(any("," in cell or cell.count(".") > 1 for cell in row) for row in cells)
    if doubtful and 2 * clear <= len(cells):
        raise InputError(
            f"the point in {doubtful[0]!r} may mark decimals or thousands, as other rows have decimal commas. "
            "Save the file with decimal points throughout."
        )
