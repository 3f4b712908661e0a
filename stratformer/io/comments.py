"""PLY and PCD have no place for a CRS or for no-data values, so these travel as comments that we read back."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from stratformer.io.reader import CloudReader
from stratformer.structures.cloud import parse_crs

_CRS, _NO_DATA = "crs: ", "no data: "


def comments_for(source: CloudReader, no_data: Mapping[str, Any]) -> list[str]:
    lines = [" ".join(line.splitlines()) for line in free_text(source.comments)]
    if source.crs is not None:
        lines.append(_CRS + " ".join(source.crs.to_wkt().splitlines()))
    if no_data:
        lines.append(_NO_DATA + json.dumps(dict(no_data), default=lambda value: value.tolist()))
    return lines


def free_text(comments: Sequence[str]) -> list[str]:
    return [line for line in comments if not line.startswith((_CRS, _NO_DATA))]


class CommentedReader(CloudReader):
    """Reads a format that has nothing but its comments to say these things."""

    def _take_comments(self, lines: list[str]) -> None:
        self.comments = lines
        for line in (line for line in reversed(lines) if line.startswith(_NO_DATA)):
            with suppress(ValueError, AttributeError, RecursionError):  # then it is just a comment
                declared = json.loads(line.removeprefix(_NO_DATA)).items()
                self.no_data = {name: value for name, value in declared if isinstance(value, int | float)}

    def _read_crs(self) -> Any:
        return next((parse_crs(line.removeprefix(_CRS)) for line in self.comments if line.startswith(_CRS)), None)
