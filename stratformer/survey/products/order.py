"""Which products to make, and making those of one labelled file."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stratformer.data import ClassMap, Preprocessing
from stratformer.errors import InputError
from stratformer.io import CloudReader, copy_cloud, open_cloud
from stratformer.settings import Positive, require, settings
from stratformer.survey.products.tile import LabelledTile, classes_named
from stratformer.survey.records import relative

_TABLES = (".csv", ".geojson", ".gpkg")
_ENDINGS = {"terrain": ".dtm.tif", "surface": ".dsm.tif", "canopy": ".chm.tif"}


@settings()
class Products:
    """Products are made from labelled files, each with its neighbours, in their own CRS and units.

    Attributes:
        terrain, surface, canopy: write that raster beside each file.
        height_above_ground: add that field to each file.
        cell: the rasters' cell size in the files' unit. By default the whole number of units nearest to a metre.
        objects: the table of all files' objects, as .csv, .geojson or .gpkg.
        object_classes: the classes to list. By default those with instances, or else buildings.
    """

    terrain: bool = False
    surface: bool = False
    canopy: bool = False
    height_above_ground: bool = False
    cell: Positive | None = None
    objects: Path | None = None
    object_classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(self.cell is None or bool(self), "--cell is for rasters. Add --terrain, --surface or --canopy.")
        require(bool(self.objects) or not self.object_classes, "--object-classes is for a table. Add --objects FILE.")
        is_table = not self.objects or self._table in _TABLES
        require(is_table, f"--objects {self.objects} must end in {', '.join(_TABLES)}.")
        can_write = self._table != ".gpkg" or importlib.util.find_spec("fudgeo") is not None
        require(can_write, 'A GeoPackage needs `pip install "stratformer[gpkg]"`. Or write a .geojson or .csv file.')

    def __bool__(self) -> bool:
        return self._on_grid or self.objects is not None

    @property
    def _on_grid(self) -> bool:
        return self.terrain or self.surface or self.canopy or self.height_above_ground

    @property
    def _table(self) -> str:
        return self.objects.suffix.lower() if self.objects else ""

    def check(self, classes: ClassMap, preprocessing: Preprocessing, panoptic: bool) -> None:
        """Refuses what this model cannot give."""
        names = ", ".join(classes.names)
        require(preprocessing.rotation is None or not self._on_grid, "Rasters and heights need scans with z up.")
        if (self.terrain or self.canopy or self.height_above_ground) and not classes_named(classes, "ground"):
            raise InputError(f"A terrain needs a class called ground, but the model has {names}.")
        if self.canopy and not classes_named(classes, "vegetation"):
            raise InputError(f"--canopy needs a class of vegetation or trees, but the model has {names}.")
        if self.objects and not self._listed(classes, panoptic):
            raise InputError(f"Say which classes to list in {self.objects}, with --object-classes and some of {names}.")

    def check_input(self, reader: CloudReader) -> None:
        """Refuses a scan of which these products cannot be made."""
        require(
            self._table != ".geojson" or (reader.crs is not None and reader.crs.geodetic_crs is not None),
            f"{reader.path} has no CRS that leads to longitude and latitude, which GeoJSON is in. "
            "Write the objects as .csv or .gpkg.",
        )

    def files(self, output: Path) -> dict[Path, str]:
        """The rasters of a labelled file, each with its kind."""
        return {output.with_name(output.stem + end): name for name, end in _ENDINGS.items() if getattr(self, name)}

    def make(
        self,
        output: Path,
        neighbours: Sequence[Path],
        classes: ClassMap,
        preprocessing: Preprocessing,
        panoptic: bool,
        field: str = "pred_label",
        before_replace: Callable[[Path], object] | None = None,
        object_scores: Sequence[float] = (),
    ) -> dict[str, Any]:
        """Writes a labelled file's rasters and heights, and returns its part of the objects as plain values.

        Args:
            neighbours: the labelled files within `tile.MARGIN` metres.
            field: holds the codes; "classification" where people's corrections count.
            before_replace: as for `copy_cloud`, when the heights are added.
            object_scores: of each `pred_instance`. Without them, an object has its points' mean `pred_score`.
        """
        # Deferred, so that labelling alone loads neither GDAL nor GEOS.
        from stratformer.survey.products.pieces import find_pieces
        from stratformer.survey.products.rasters import Rasters

        with open_cloud(output) as reader:
            self.check_input(reader)
            tile = LabelledTile(reader, classes, preprocessing, field, object_scores)
            has_ground = bool(classes_named(classes, "ground")) and preprocessing.rotation is None
            rasters = Rasters(tile, neighbours, self.cell) if self._on_grid or has_ground else None
            heights, things = rasters.heights if rasters and has_ground else None, classes.things if panoptic else ()
            pieces = find_pieces(tile, self._listed(classes, panoptic), things, heights) if self.objects else []
            if rasters is not None:
                for path, name in self.files(output).items():
                    rasters.write(name, path)
                if self.height_above_ground:
                    copy_cloud(reader, output, rasters.height_field, before_replace=before_replace)
            crs = reader.crs and reader.crs.to_wkt()
        return {"crs": crs, "neighbours": [relative(path, output.parent) for path in neighbours], "pieces": pieces}

    def write_objects(self, parts: Mapping[Path, Mapping[str, Any]]) -> int:
        """Joins what `make` returned for each file, writes the table, and returns its number of rows."""
        from stratformer.survey.products.objects import join_pieces
        from stratformer.survey.products.tables import write_table

        assert self.objects is not None
        objects = join_pieces(parts)
        write_table(self.objects, objects, next((part["crs"] for part in parts.values() if part["crs"]), None))
        return len(objects)

    def _listed(self, classes: ClassMap, panoptic: bool) -> list[int]:
        for name in self.object_classes:
            require(name in classes.names, f"--object-classes: '{name}' is none of {', '.join(classes.names)}.")
        usual = classes.things if panoptic else classes_named(classes, "building") or classes.things
        return [classes.names.index(name) for name in self.object_classes] or list(usual)
