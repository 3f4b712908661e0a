"""How a text file writes a row: its separator, decimal mark, quotes and comments."""

import re
from dataclasses import dataclass

from stratformer.io.lines import NOT_FINITE

# A row may also start with a spreadsheet's error value, such as #DIV/0!, and is then no comment.
COMMENT = re.compile(r"//|%|```|#(?!N/A|[A-Z/0]+[!?][\s,;|])")
MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "null", "none", "-"}
)
SEPARATORS = ("\t", ";", "|", ",", " ")  # " " stands for any run of blanks
_SPACED_GROUPS = "[ '\u2019\u00a0\u202f]"
GROUPED = {
    ".": re.compile(rf"[+-]?[1-9][0-9]{{0,2}}((,|{_SPACED_GROUPS})[0-9]{{3}})+(\.[0-9]*)?"),
    ",": re.compile(rf"[+-]?[1-9][0-9]{{0,2}}((\.|{_SPACED_GROUPS})[0-9]{{3}})+(,[0-9]*)?"),
}
_PLAIN = re.compile(r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_QUOTED, _WORD = r'"(?:[^"]|"")*"', "[\\S\u00a0\u202f]"
_CELL = {mark: re.compile(rf"(?:^|(?<=[{mark}]))(?: *{_QUOTED})?[^{mark}]*") for mark in SEPARATORS}
_CELL[" "] = re.compile(rf"{_QUOTED}{_WORD}*|{_WORD}+")
_REMARK = re.compile(r"(?<=\S)\s+(?:#|//)(?: |$)")
_LONGEST_NUMBER = 400  # the largest float, printed in full


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str = "."
    width: int = 0  # cells in a row
    axes: tuple[int, ...] = (0, 1, 2)  # the cells with x, y and z
    header: tuple[str, ...] | None = None
    header_line: int = 0
    header_separator: str = ""
    first_line: int = 0  # the number of the first line with a point

    def spans(self, line: str) -> list[tuple[int, int]]:
        """Where the cells lie, with their quotes."""
        return [match.span() for match in _CELL[self.separator].finditer(self._without_remark(line))]

    def cells(self, line: str) -> list[str]:
        line = self._without_remark(line)
        if '"' in line:
            return [_unquoted(cell.strip()) for cell in _CELL[self.separator].findall(line)]
        cells = _CELL[" "].findall(line) if self.separator == " " else line.split(self.separator)
        return [cell.strip() for cell in cells]

    def _without_remark(self, line: str) -> str:
        """A row may end in `# remark`. Within a cell of text, as in `post # 3`, that is part of the cell."""
        if ("#" in line or "//" in line) and (remark := _REMARK.search(line)) and '"' not in line[: remark.start()]:
            cells = self.cells(line[: remark.start()])
            if len(cells) >= max(self.width, 3) and (self.separator == " " or self.number(cells[-1])):
                return line[: remark.start()]
        return line

    def filled_cells(self, line: str) -> list[str]:
        """Without the empty cells that a separator at the end of the line adds."""
        cells = self.cells(line)
        while cells and not cells[-1]:
            cells.pop()
        return cells

    def number(self, cell: str) -> str | None:
        """The cell as Python writes numbers, or None if it is not one."""
        cell = cell.replace("\u2212", "-")
        # With a blank, it is more likely two halves of numbers with decimal commas.
        if len(cell) > _LONGEST_NUMBER or (" " in cell and self.separator == ","):
            return None
        if ("#" in cell or "(" in cell) and NOT_FINITE.fullmatch(cell):
            return "nan"
        if GROUPED[self.decimal].fullmatch(cell):
            cell = re.sub(f"[^0-9+{self.decimal}-]", "", cell)
        if self.decimal == ",":
            cell = "" if "." in cell else cell.replace(",", ".")
        return cell if _PLAIN.fullmatch(cell) else None

    def count_numbers(self, line: str) -> int:
        return sum(self.number(cell) is not None for cell in self.cells(line))

    def has_coordinates(self, line: str) -> bool:
        """Whether it has a row's cells, with a number or a gap for each of x, y and z."""
        cells = self.cells(line)
        if len(cells) < max(self.width, max(self.axes) + 1) or any(cells[self.width :]):
            return False
        return all(self.number(cells[axis]) or cells[axis].lower() in MISSING for axis in self.axes)

    def is_comment(self, line: str) -> bool:
        """A row whose first cell is a name, such as the mark `#1`, is a point."""
        if not COMMENT.match(line):
            return False
        return not (self.has_coordinates(line) and self.count_numbers(line))


def _unquoted(cell: str) -> str:
    if len(cell) > 1 and cell[0] == '"' == cell[-1]:
        return cell[1:-1].replace('""', '"').strip()
    return cell
