"""Writes LAS and LAZ in chunks: a byte-exact copy of a LAS source with changed fields, or a new file from any cloud."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import chain
from typing import BinaryIO

import laspy
import lazrs
import numpy as np

from stratformer.errors import InputError
from stratformer.io import colour, records
from stratformer.io.changes import Changes
from stratformer.io.comments import free_text
from stratformer.io.las import extra_bytes, laz
from stratformer.io.las.extra_bytes import SHADOW_PREFIX, Extra
from stratformer.io.las.header import EXTRA_BYTES, LASZIP, NOTE, TEXT, WAVEFORMS, WKT, Header, Record
from stratformer.io.las.reader import RETURNS, LasReader
from stratformer.io.reader import CHUNK_POINTS, CloudReader, bounds_of
from stratformer.io.source import SourceFile
from stratformer.structures.cloud import CHANNELS, Fields, PointCloud, field_key

_Block = tuple[laspy.PackedPointRecord, list[tuple[Extra, np.ndarray]]]
_FIRST_MINOR_VERSION = {0: 0, 1: 0, 2: 2, 3: 2, 4: 3, 5: 3}
_COPC_ONLY = b"copc"


def copy_las(stream: BinaryIO, source: LasReader, changes: Changes, compress: bool, note: str | None) -> None:
    """Copies the stored records, so coordinates, flags and waveforms stay exact. COPC becomes plain LAZ."""

    def blocks() -> Iterator[_Block]:
        for raw in source.guarded(source.raw_chunks(CHUNK_POINTS)):
            points = source.standard(raw)
            added = _set_standard(points, changes.added(source.decode(raw)))
            replaced = {field_key(name) for name in (*changes.remove, *added)}
            kept = [(extra, raw[:, at]) for extra, at in source.extras.items() if field_key(extra.name) not in replaced]
            yield points, [*kept, *extra_bytes.encode(added, {})]

    _write(stream, source.header, blocks(), compress, note, source.file)


def write_las(stream: BinaryIO, source: CloudReader, changes: Changes, compress: bool, note: str | None) -> None:
    """Writes LAS 1.4, or the version, point format, scale and records of the file that the cloud came from."""
    chunks = changes.chunks()
    first = next(chunks)
    from_las = isinstance(source.header, Header)
    header = deepcopy(source.header) if from_las else _new_header(source, first)
    header.evlrs = [record for record in header.evlrs if record.data is not None]
    box, misfits = _survey(source, header.point_format)
    if not from_las or not records.fits(np.round((box - header.offsets) / header.scales), np.int32):
        header.values["scales"], header.values["offsets"] = _quantisation(box)
    # Of the new fields, only the first chunk is known by now.
    shadowed = (misfits - changes.keys | _misfit_keys(first, header.point_format)) - set(() if from_las else CHANNELS)
    keep_stored = not from_las and colour.is_finer_than(np.uint16, source.stored_chunks())

    def block(chunk: PointCloud) -> _Block:
        points = laspy.PackedPointRecord.zeros(len(chunk), header.point_format)
        for axis, name in enumerate("XYZ"):
            points.array[name] = np.round((chunk.xyz[:, axis] - header.offsets[axis]) / header.scales[axis])
        fields = colour.with_channels(chunk) if from_las else colour.with_depth(chunk, np.uint16, keep_stored)
        others = _set_standard(points, fields, shadowed)
        if not from_las and len(chunk):
            number, count = (np.maximum(np.array(points[name]), 1) for name in RETURNS)
            points[RETURNS[0]], points[RETURNS[1]] = number, np.maximum(number, count)
        declared = {field_key(name): value for name, value in chunk.no_data.items()}
        no_data = {name: declared[field_key(name)] for name in others if field_key(name) in declared}
        return points, list(extra_bytes.encode(others, no_data))

    _write(stream, header, map(block, chain([first], chunks)), compress, note, source.file)


def _new_header(source: CloudReader, first: PointCloud) -> Header:
    header = Header.new((8 if "nir" in first.fields else 7) if first.has_colour else 6)
    if source.crs is not None:
        # LAS 1.4 asks for the first edition of WKT, which cannot express every system.
        wkt = source.crs.to_wkt("WKT1_GDAL") if len(source.crs.axis_info) == 2 or source.crs.is_compound else None
        header.vlrs.append(Record(*WKT, (wkt or source.crs.to_wkt()).encode() + b"\0", b"OGC WKT"))
    if text := "\n".join(free_text(source.comments)).encode("utf-8", "surrogateescape"):
        (header.vlrs if len(text) < 0xFFFF else header.evlrs).append(Record(*TEXT, text + b"\0", b"Comments"))
    return header


def _survey(source: CloudReader, point_format: laspy.PointFormat) -> tuple[np.ndarray, set[str]]:
    """The box of the points, and the keys of the fields that somewhere do not fit the dimension of their name."""
    misfits, boxes = set(), []
    for chunk in source.stored_chunks():
        if not np.isfinite(chunk.xyz).all():
            raise InputError("LAS cannot hold rows with non-finite coordinates. Write .ply or .pcd.")
        boxes.append(PointCloud(bounds_of([chunk])))
        misfits |= _misfit_keys(chunk, point_format)
    return bounds_of(boxes) if source.num_points else np.zeros((2, 3)), misfits


def _misfit_keys(chunk: PointCloud, point_format: laspy.PointFormat) -> set[str]:
    """A standard dimension cannot declare a no-data value either."""
    dimensions, keys = _dimensions(point_format), set()
    for name, values in chunk.fields.items():
        dimension = dimensions.pop(field_key(name), None)
        if dimension and (name in chunk.no_data or len(_misfits(records.numeric(name, values), dimension))):
            keys.add(field_key(name))
    return keys


def _quantisation(box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scales and offsets: the finest power of ten, down to 1e-9, at which the cloud fits into 32-bit integers."""
    offsets = np.round(box[0] / 2 + box[1] / 2)
    reach = np.maximum(abs(box - offsets).max(axis=0), 2.0)
    return 10.0 ** np.ceil(np.log10(reach / 2.1e9)), offsets


def _dimensions(point_format: laspy.PointFormat) -> dict[str, laspy.DimensionInfo]:
    return {field_key(item.name): item for item in list(point_format.standard_dimensions)[3:]}


def _set_standard(
    points: laspy.PackedPointRecord, fields: Mapping[str, np.ndarray], shadowed: Collection[str] = ()
) -> Fields:
    """Stores the fields for which the point format has a dimension, and returns the others."""
    dimensions, others = _dimensions(points.point_format), {}
    for name, values in fields.items():
        values, key = records.numeric(name, values), field_key(name)
        dimension = dimensions.pop(key, None)
        if dimension is None:
            others[name] = values
        elif key in shadowed:
            others[SHADOW_PREFIX + dimension.name] = values
        elif len(misfits := _misfits(values, dimension)):
            raise InputError(
                f"{dimension.name} {misfits[0]} does not fit LAS point format {points.point_format.id}, which holds "
                f"{dimension.min} to {dimension.max}. Use other values, or convert the file to LAS 1.4, format 6 or up."
            )
        elif len(values):
            points[dimension.name] = values.astype(dimension.dtype or np.uint8)
    return Fields(others)


def _misfits(values: np.ndarray, dimension: laspy.DimensionInfo) -> np.ndarray:
    if values.ndim > 1:
        return values
    if dimension.kind == laspy.DimensionKind.FloatingPoint:
        return values[:0] if records.fits(values, dimension.dtype) else values
    return values[~((values >= dimension.min) & (values <= dimension.max) & (values == np.round(values)))]


def _output_header(template: Header, extras: list[Extra], compress: bool, note: str | None) -> Header:
    records.check_unique(extra.name for extra in extras)
    header, point_format = deepcopy(template), template.point_format
    stale = (LASZIP, EXTRA_BYTES) if note is None else (LASZIP, EXTRA_BYTES, NOTE)
    for kept in (header.vlrs, header.evlrs):
        kept[:] = [record for record in kept if record.kind not in stale and record.kind[0] != _COPC_ONLY]
    if len(extras) > 341:
        raise InputError(f"LAS holds at most 341 extra fields, not {len(extras)}. Write .ply or .npz.")
    if extras:
        header.vlrs.append(Record(*EXTRA_BYTES, b"".join(extra.descriptor for extra in extras), b"Extra Bytes Record"))
    if note is not None:
        header.vlrs.append(Record(*NOTE, note.encode()))
    extra_size = sum(extra.dtype.itemsize for extra in extras)
    if point_format.size + extra_size > 0xFFFF:
        raise InputError("a LAS point holds at most 65,535 bytes. Write .ply or .npz.")
    if compress:
        layout = lazrs.LazVlr.new_for_compression(point_format.id, extra_size)
        header.vlrs.append(Record(*LASZIP, bytes(layout.record_data())))
    # 1.0 has the layout of 1.1, and few programs still take it.
    header.values["minor"] = max(header["minor"], 1, _FIRST_MINOR_VERSION.get(point_format.id, 4))
    header.values["format"] = point_format.id + 128 * compress
    header.values["point_size"] = point_format.size + extra_size
    return header


def _write(
    stream: BinaryIO, template: Header, blocks: Iterator[_Block], compress: bool, note: str | None, file: SourceFile
) -> None:
    first = next(blocks)
    header = _output_header(template, [extra for extra, _ in first[1]], compress, note)
    stream.write(header.to_bytes())
    compressor = laz.compressor(stream, lazrs.LazVlr(header.find(LASZIP)[0])) if compress else None
    corners, by_return, channels = [], np.zeros(16, np.int64), set()
    for points, extras in chain([first], blocks):
        if not len(points):
            continue
        if compress and header.point_format.id in (9, 10):
            channels.update(np.unique(points["scanner_channel"][points["wavepacket_size"] > 0]).tolist())
        if len(channels) > 1:  # lazrs (seen in 0.8) does not give such packets back as they were
            raise InputError("compression would damage the waveform fields of its several channels. Write .las.")
        corners += [[limit(points.array[axis]) for axis in "XYZ"] for limit in (np.min, np.max)]
        by_return += np.bincount(np.array(points["return_number"]), minlength=16)
        standard = points.array.view(np.uint8).reshape(len(points), -1)
        data = np.concatenate([standard, *(data for _, data in extras)], axis=1).reshape(-1)
        compressor.compress_many(data) if compressor else stream.write(data.data)
    if compressor:
        compressor.done()
    _state_totals(header, np.array(corners), by_return)
    _append_records(stream, header, file)
    stream.seek(0)
    stream.write(header.to_bytes())


def _state_totals(header: Header, corners: np.ndarray, by_return: np.ndarray) -> None:
    values, count = header.values, int(by_return.sum())
    with np.errstate(over="ignore"):
        box = corners * header.scales + header.offsets if count else np.zeros((1, 3))
    values["max_min"] = np.stack([box.max(axis=0), box.min(axis=0)], axis=1)
    values["count"], values["by_return"] = count, by_return[1:]
    # Programs from before LAS 1.4 can read its point formats 0 to 5, if it gives them their counts.
    is_legacy = header.point_format.id <= 5 and count < 2**32
    values["legacy_count"], values["legacy_by_return"] = (count, by_return[1:6]) if is_legacy else (0, 0)


def _append_records(stream: BinaryIO, header: Header, file: SourceFile) -> None:
    """Appends the extended records in blocks, as waveforms can be larger than memory, and points the header at them."""
    values, old_waveforms = header.values, header["waveforms_start"]
    values["waveforms_start"], values["num_evlrs"] = 0, len(header.evlrs)
    values["evlrs_start"] = stream.seek(0, 2) if header.evlrs else 0
    for record in header.evlrs:
        head = record.head(extended=True)
        if record.kind == WAVEFORMS or record.span.start - len(head) == old_waveforms:
            values["waveforms_start"] = stream.tell()
        parts: Iterable[bytes] = file.blocks(record.span) if record.data is None else [record.data]
        stream.writelines(chain([head], parts))
