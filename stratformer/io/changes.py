"""The fields that a copy adds, replaces and leaves out."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from stratformer.errors import InputError
from stratformer.io.reader import CloudReader
from stratformer.structures.cloud import Fields, PointCloud, colour_fields, field_key

NewFields = Callable[[PointCloud, slice], Mapping[str, np.ndarray]]


class Changes:
    """Asks for the new fields of each chunk once, in file order.

    Attributes:
        keys: those of the fields that have been added so far.
    """

    def __init__(
        self, source: CloudReader, fields: Mapping[str, np.ndarray] | NewFields | None, remove: Collection[str] = ()
    ) -> None:
        self._source, self.remove = source, remove
        self._new_fields = fields if callable(fields) else _sliced(fields or {}, source.num_points)
        self._layouts: set[tuple] = set()
        self._done = 0
        self.keys: set[str] = set()

    def added(self, stored: PointCloud) -> Fields:
        """The new fields of the next chunk. The header is written from the first, so all must be alike."""
        rows = slice(self._done, self._done + len(stored))
        fields = stored.with_fields(self._new_fields(self._source.without_filler(stored), rows)).fields
        self._done, self.keys = rows.stop, set(map(field_key, fields))
        types = ((name, "text" if v.dtype.kind in "USO" else v.dtype.name, v.shape[1:]) for name, v in fields.items())
        self._layouts.add(tuple(types))
        if len(self._layouts) > 1:
            raise InputError(f"the new fields must have the same names and types in every chunk, not {self._layouts}.")
        return fields

    def chunks(self) -> Iterator[PointCloud]:
        """The source's chunks with the changes made."""
        for chunk in self._source.stored_chunks():
            added, fields = self.added(chunk), Fields(chunk.fields)
            for name in set(filter(None, map(fields.spelling, self.remove))):
                del fields[name]
            fields.update(added)
            changed = chunk.with_fields(fields)
            kept = (name for name in chunk.no_data if name in fields and name not in added)
            changed.no_data = {name: chunk.no_data[name] for name in kept}
            if names := colour_fields(added):  # a new colour has a scale of its own, which all chunks must share
                changed._colour_scale = {"uint16": 65535.0, "uint8": 255.0}.get(added[names[0]].dtype.name)
            yield changed


def _sliced(fields: Mapping[str, np.ndarray], num_points: int) -> NewFields:
    for name, values in fields.items():
        if len(values) != num_points:
            raise InputError(f"Field {name!r} has {len(values):,} rows, but the file has {num_points:,} points.")
    return lambda _chunk, rows: {name: values[rows] for name, values in fields.items()}
