"""The class map: which label codes make up each class, which are ignored, and which classes are countable things."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stratformer.errors import InputError

IGNORED = -1
_ENTRY_KEYS = ("name", "codes", "output", "thing")
_EXAMPLE = "[{name: ground, codes: 2}, {name: vegetation, codes: [3, 4, 5], output: 5}]"


@dataclass(frozen=True)
class ClassMap:
    """Maps the codes in a data set's files to class indices and back.

    Attributes:
        names: One name per class. A class's index is its position here.
        codes: For each class, the codes that belong to it.
        output_codes: For each class, the code that predictions are written with.
        ignore: Codes that count neither in the loss nor in the scores.
        things: Indices of the classes that have instances.
    """

    names: tuple[str, ...]
    codes: tuple[tuple[int, ...], ...]
    output_codes: tuple[int, ...]
    ignore: tuple[int, ...] = ()
    things: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not self.names:
            raise InputError(f"data.classes is empty. Give a list such as {_EXAMPLE}.")
        _refuse_repeats(self.names, "The class name {} is used twice in data.classes.")
        _refuse_repeats(
            [*(code for codes in self.codes for code in codes), *self.ignore],
            "Code {} appears twice in data.classes and data.ignore. A code has one class or is ignored.",
        )
        for name, codes, output in zip(self.names, self.codes, self.output_codes, strict=True):
            if output not in codes:
                raise InputError(f"The output code {output} of class '{name}' is not one of its codes {list(codes)}.")

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> ClassMap:
        """Reads ``{"classes": [entry, ...], "ignore": [code, ...]}``.

        An entry is a name, or a dict with ``name`` and optionally ``codes`` (default: the entry's position),
        ``output`` (default: the first code) and ``thing`` (default: false).
        """
        listed = description["classes"]
        if isinstance(listed, str) or not isinstance(listed, Sequence):
            raise InputError(f"data.classes must be a list such as {_EXAMPLE}, not {listed!r}.")
        entries = [_complete_entry(entry, position) for position, entry in enumerate(listed)]
        return cls(
            names=tuple(entry["name"] for entry in entries),
            codes=tuple(entry["codes"] for entry in entries),
            output_codes=tuple(entry["output"] for entry in entries),
            ignore=as_codes(description.get("ignore"), "data.ignore"),
            things=tuple(index for index, entry in enumerate(entries) if entry["thing"]),
        )

    def to_dict(self) -> dict[str, Any]:
        classes = [
            {"name": name, "codes": list(codes), "output": output, "thing": index in self.things}
            for index, (name, codes, output) in enumerate(zip(self.names, self.codes, self.output_codes, strict=True))
        ]
        return {"classes": classes, "ignore": list(self.ignore)}

    def encode(self, codes: np.ndarray, source: str) -> np.ndarray:
        """Returns the int64 class index of each code, -1 if it is ignored. Errors name ``source``.

        NaN, which some programs write for unlabelled points, is ignored if the code -1 is.
        """
        if codes.dtype.kind == "f" and IGNORED in self.ignore:
            codes = np.where(np.isnan(codes), IGNORED, codes)
        table = {code: index for index, own in enumerate(self.codes) for code in own}
        table.update(dict.fromkeys(self.ignore, IGNORED))
        known = np.array(sorted(table))
        position = np.searchsorted(known, codes).clip(max=len(known) - 1)
        unknown = known[position] != codes
        if unknown.any():
            strangers = np.unique(codes[unknown])
            shown = ", ".join(f"{code:.10g}" for code in strangers[:8]) + (", ..." if len(strangers) > 8 else "")
            raise InputError(
                f"{source}: label {shown} is outside the class map, which knows {_abridged(known.tolist())}. "
                "Add it to a class in data.classes, or to data.ignore."
                + (" There, -1 stands for nan." if np.isnan(strangers).any() else "")
            )
        return np.array([table[code] for code in known], dtype=np.int64)[position]

    def decode(self, indices: np.ndarray) -> np.ndarray:
        """Returns the int64 output code of each class index. -1 stays -1."""
        return np.array([*self.output_codes, IGNORED], dtype=np.int64)[indices]


def as_codes(value: Any, setting: str) -> tuple[int, ...]:
    """Reads a setting that holds no, one or several whole numbers."""
    if value is None:
        return ()
    values = value if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(code, (int, np.integer)) and not isinstance(code, bool) for code in values):
        raise InputError(f"{setting} must be a whole number or a list of them, not {value!r}.")
    return tuple(int(code) for code in values)


def _complete_entry(entry: Any, position: int) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        entry = {"name": entry}
    if "name" not in entry or not set(entry) <= set(_ENTRY_KEYS):
        raise InputError(
            f"The entry {dict(entry)} of data.classes needs a name and may have codes, output and thing, "
            f"as in {_EXAMPLE}."
        )
    name = str(entry["name"])
    codes = as_codes(entry.get("codes", position), f"The codes of class '{name}'")
    if not codes:
        raise InputError(f"Class '{name}' has no codes. Give it at least one, or remove it from data.classes.")
    return {"name": name, "codes": codes, "output": entry.get("output", codes[0]), "thing": bool(entry.get("thing"))}


def _refuse_repeats(values: Sequence[Any], message: str) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise InputError(message.format(repr(value)))


def _abridged(codes: list[int]) -> str:
    return str(codes) if len(codes) <= 24 else f"{len(codes)} codes from {codes[0]} to {codes[-1]}"
