"""The class map: which label codes make up each class, which are ignored, and which classes are countable things."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from stratformer.data.content import name_hash
from stratformer.data.fields import NOTHING, as_ids, scalar_field
from stratformer.errors import InputError, some_of
from stratformer.settings import in_section, require, settings
from stratformer.slots import plain
from stratformer.structures.cloud import PointCloud

IGNORED = NOTHING
_EXAMPLE = "[{name: ground, codes: 2}, {name: vegetation, codes: [3, 4, 5], output: 5}]"


def _listed(value: Any) -> Any:
    return () if value is None else value if isinstance(value, list | tuple) else [value]


Codes = Annotated[tuple[Annotated[int, Field(strict=True)], ...], BeforeValidator(_listed)]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda names: list(map(str, _listed(names))))]


@settings()
class _Entry:
    name: Annotated[str, BeforeValidator(str)]
    codes: Annotated[Codes, Field(min_length=1)]
    output: int | None = None
    thing: bool | None = False
    origins: Names = ()


@settings()
class _Codes:
    ignore: Codes


@settings()
class Recoding:
    """What some codes mean in some scenes: one class, one of several (a partial label), or nothing.

    Attributes:
        files: patterns for the ends of scenes' names, or hashes of such ends. None: every scene.
    """

    codes: dict[int, Names]
    files: Names | None = None

    def applies_to(self, scene: str) -> bool:
        parts = scene.split("/")  # Under another root or split, its name has other folders in front.
        if self.files is None or any(name_hash("/".join(parts[at:])) in self.files for at in range(len(parts))):
            return True
        # A scene's name has no extension, but people will write one.
        patterns = [PurePosixPath(pattern) for pattern in self.files if PurePosixPath(pattern).name]
        return any(
            PurePosixPath(scene + end).match(str(pattern))
            for pattern in patterns
            for end in ("", pattern.suffix.replace(".*", ""))
        )


@dataclass(frozen=True)
class ClassMap:
    """Maps the codes in a data set's files to labels and back.

    A label is a class's index, -1 if it is ignored, or below -1 if it is one of several `candidates`.

    Attributes:
        names: One name per class. A class's index is its position here.
        codes: For each class, the codes that belong to it.
        output_codes: For each class, the code that predictions are written with.
        ignore: Codes that count neither in the loss nor in the scores.
        things: Indices of the classes that have instances.
        recode: Rules that go before `codes` and `ignore`, the later ones first. `for_scene` picks a scene's.
        origins: For each class, the classes of a starting model that it comes from; by default its namesake.
    """

    names: tuple[str, ...]
    codes: tuple[tuple[int, ...], ...]
    output_codes: tuple[int, ...]
    ignore: tuple[int, ...] = ()
    things: tuple[int, ...] = ()
    recode: tuple[Recoding, ...] = field(default=(), compare=False)
    origins: tuple[tuple[str, ...], ...] = field(default=(), compare=False)
    scene: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        require(self.names, f"data.classes is empty. Give a list such as {_EXAMPLE}.")
        _refuse_repeats(self.names, "The class name {} is used twice in data.classes.")
        _refuse_repeats(
            [*(code for codes in self.codes for code in codes), *self.ignore],
            "Code {} appears twice in data.classes and data.ignore. A code has one class or is ignored.",
        )
        for name, codes, output in zip(self.names, self.codes, self.output_codes, strict=True):
            require(
                output in codes, f"The output code {output} of class '{name}' is not one of its codes {list(codes)}."
            )
        for name in (name for rule in self.recode for names in rule.codes.values() for name in names):
            require(name in self.names, f"data.recode names '{name}', but the classes are {', '.join(self.names)}.")
        object.__setattr__(self, "origins", self.origins or tuple((name,) for name in self.names))

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> ClassMap:
        """Reads `{"classes": [entry, ...], "ignore": [code, ...], "recode": [rule, ...]}`.

        An entry is a name, or a dict with `name` and optionally `codes` (default: the entry's position), `output`
        (default: the first code), `thing` and `from`.
        """
        listed = description["classes"]
        require(isinstance(listed, list | tuple), f"data.classes must be a list such as {_EXAMPLE}, not {listed!r}.")
        entries, rules = [], []
        for position, entry in enumerate(listed):
            entry = {"codes": position, **(entry if isinstance(entry, Mapping) else {"name": entry})}
            with in_section(f"data.classes[{position}]"):
                entries.append(_Entry(**{"origins" if key == "from" else str(key): entry[key] for key in entry}))
        for position, rule in enumerate(_listed(description.get("recode"))):
            require(isinstance(rule, Mapping), f"data.recode holds rules like {{codes: {{1: [a, b]}}}}, not {rule!r}.")
            with in_section(f"data.recode[{position}]"):
                rules.append(Recoding(**{str(key): value for key, value in rule.items()}))
        with in_section("data"):
            ignore = _Codes(description.get("ignore")).ignore  # type: ignore[arg-type]
        return cls(
            names=tuple(entry.name for entry in entries),
            codes=tuple(entry.codes for entry in entries),
            output_codes=tuple(entry.codes[0] if entry.output is None else entry.output for entry in entries),
            ignore=ignore,
            things=tuple(index for index, entry in enumerate(entries) if entry.thing),
            recode=tuple(rules),
            origins=tuple(entry.origins or (entry.name,) for entry in entries),
        )

    def to_dict(self) -> dict[str, Any]:
        entries = []
        for index, (name, codes, output) in enumerate(zip(self.names, self.codes, self.output_codes, strict=True)):
            entry = {"name": name, "codes": codes, "output": output, "thing": index in self.things}
            entries.append(entry | ({} if self.origins[index] == (name,) else {"from": self.origins[index]}))
        rules = {"recode": list(map(asdict, self.recode))} if self.recode else {}
        return plain({"classes": entries, "ignore": self.ignore, **rules})

    def for_scene(self, name: str) -> ClassMap:
        """The map that reads this scene's codes. Its labels mean the same as those of any other scene."""
        return replace(self, scene=name) if self.recode else self

    @cached_property
    def groups(self) -> list[tuple[int, ...]]:
        """The classes that the labels -2, -3, ... may be."""
        meanings = (self._indices(names) for rule in self.recode for names in rule.codes.values())
        return sorted({indices for indices in meanings if len(indices) > 1})

    @cached_property
    def label_of_code(self) -> dict[int, int]:
        table = {code: index for index, own in enumerate(self.codes) for code in own}
        table |= dict.fromkeys(self.ignore, IGNORED)
        for rule in self.recode:
            if rule.files is None or (self.scene is not None and rule.applies_to(self.scene)):
                for code, names in rule.codes.items():
                    indices = self._indices(names) or (IGNORED,)
                    table[code] = indices[0] if len(indices) == 1 else IGNORED - 1 - self.groups.index(indices)
        return table

    def candidates(self, labels: np.ndarray) -> np.ndarray:
        """Returns bool [N, classes]: what each partial label may be. All other rows are False."""
        table = np.zeros((len(self.groups) + 1, len(self)), dtype=bool)
        for row, indices in enumerate(self.groups, start=1):
            table[row, indices] = True
        return table[(IGNORED - labels).clip(min=0)]

    def read(self, cloud: PointCloud, name: str, source: str) -> np.ndarray:
        """Returns the int64 labels in a cloud's field. Its no-data value is ignored."""
        codes = scalar_field(cloud, name, source)
        meant = ~cloud.missing(name)
        if not np.isfinite(cloud.xyz).all():  # A depth image's empty pixels may hold any filler.
            meant &= np.isfinite(cloud.xyz).all(axis=1) | np.isin(codes, list(self.label_of_code))
        if meant.all():
            return self.encode(codes, source)
        labels = np.full(len(codes), IGNORED, dtype=np.int64)
        labels[meant] = self.encode(codes[meant], source)
        return labels

    def encode(self, codes: np.ndarray, source: str) -> np.ndarray:
        """Returns the int64 label of each code. NaN counts as the code -1. Errors name `source`."""
        codes, known = as_ids(codes, source, "of labels"), np.array(sorted(self.label_of_code))
        position = np.searchsorted(known, codes).clip(max=len(known) - 1)
        if (unknown := known[position] != codes).any():
            shown = some_of(np.unique(codes[unknown]).tolist(), 8)
            knows = str(known.tolist()) if len(known) <= 24 else f"{len(known)} codes from {known[0]} to {known[-1]}"
            raise InputError(
                f"{source}: label {shown} is outside the class map, which knows {knows}. "
                "Add it to a class in data.classes, or to data.ignore."
            )
        return np.array([self.label_of_code[code] for code in known], dtype=np.int64)[position]

    def decode(self, indices: np.ndarray) -> np.ndarray:
        """Returns the int64 output code of each class index. -1 stays -1."""
        return np.array([*self.output_codes, IGNORED], dtype=np.int64)[np.maximum(indices, IGNORED)]

    def _indices(self, names: Sequence[str]) -> tuple[int, ...]:
        return tuple(sorted({self.names.index(name) for name in names}))


def _refuse_repeats(values: Sequence[Any], message: str) -> None:
    for value, count in Counter(values).items():
        require(count == 1, message.format(repr(value)))
