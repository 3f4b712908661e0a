"""Writes LAS and LAZ: a byte-exact copy of a LAS source with changed fields, or a new file from any cloud."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import chain
from typing import BinaryIO, NamedTuple

import laspy
import numpy as np
from laspy.vlrs.vlrlist import VLRList

from stratformer.errors import InputError
from stratformer.io import records
from stratformer.io.las import LASZIP_RECORD, SHADOW_PREFIX, LasReader, ascii_text, laz_backend
from stratformer.io.reader import CHUNK_POINTS, naming_file
from stratformer.structures.cloud import CHANNELS, Fields, PointCloud, field_key

_EXTRA_BYTES_RECORD = ("LASF_Spec", 4)
# Reserved, data type, options, name, then no-data, limits, scale and offset (all unused here), description.
_DESCRIPTOR = struct.Struct("<2xBB32s124x32s")
_DATA_TYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"]
_FIRST_MINOR_VERSION = {0: 1, 1: 1, 2: 2, 3: 2, 4: 3, 5: 3}
_WAVEFORM_OFFSET_AT, _EVLR_OFFSET_AT = 227, 235


class _Extra(NamedTuple):
    """An extra dimension: its entry in the extra-bytes record and its stored bytes [N, size]."""

    name: str
    descriptor: bytes
    data: np.ndarray


def copy_las(
    stream: BinaryIO,
    source: LasReader,
    new_fields: Callable[[PointCloud, slice], Mapping[str, np.ndarray]],
    remove: Collection[str],
    compress: bool,
) -> None:
    """Copies the stored records, so coordinates, flags and waveforms stay exact. COPC becomes plain LAZ."""

    def changed_chunks() -> Iterator[tuple[np.ndarray, list[_Extra]]]:
        raw_chunks = source.raw_chunks(CHUNK_POINTS)
        for rows in source._spans(CHUNK_POINTS):
            with naming_file(source.path):
                points = next(raw_chunks)
            added = _set_standard(points, new_fields(source.decode(points), rows))
            replaced = {field_key(name) for name in (*remove, *added)}
            kept = [extra for extra in _stored_extras(points, source) if field_key(extra.name) not in replaced]
            yield _standard_bytes(points), kept + _new_extras(added)
        raw_chunks.close()

    _write_points(stream, source.header, changed_chunks(), compress)
    _copy_evlrs(stream, source)


def write_las(stream: BinaryIO, cloud: PointCloud, compress: bool) -> None:
    """Writes LAS 1.4, or the version, point format, scale and records of the file that the cloud came from."""
    if not np.isfinite(cloud.xyz).all():
        count = (~np.isfinite(cloud.xyz).all(axis=1)).sum()
        raise InputError(f"LAS cannot hold the {count:,} rows with non-finite coordinates. Write .ply or .pcd.")
    fields = Fields(records.with_colour_channels(cloud))
    from_las = isinstance(cloud.header, laspy.LasHeader)
    header = deepcopy(cloud.header) if from_las else _new_header(cloud, fields)
    if not from_las and cloud.has_colour:
        for channel, values in zip(CHANNELS, _colour_channels(cloud, fields), strict=True):
            fields[channel] = values
    if not from_las or not records.fits(np.round((cloud.xyz - header.offsets) / header.scales), np.int32):
        header.scales, header.offsets = _quantisation(cloud.xyz)
    points = laspy.PackedPointRecord.zeros(len(cloud), laspy.PointFormat(header.point_format.id))
    for axis, name in enumerate("XYZ"):
        points.array[name] = np.round((cloud.xyz[:, axis] - header.offsets[axis]) / header.scales[axis])
    extras = _new_extras(_set_standard(points, fields, shadow_misfits=True))
    _write_points(stream, header, iter([(_standard_bytes(points), extras)]), compress, header.evlrs)


def _new_header(cloud: PointCloud, fields: Fields) -> laspy.LasHeader:
    header = laspy.LasHeader(version="1.4", point_format=(8 if "nir" in fields else 7) if cloud.has_colour else 6)
    header.global_encoding.wkt = True  # required from point format 6 on
    header.generating_software = "stratformer"
    return header


def _colour_channels(cloud: PointCloud, fields: Fields) -> list[np.ndarray]:
    """Whole numbers stay as they are; floats become 16 bits."""
    channels = [fields[channel] for channel in CHANNELS]
    if cloud.colour_scale > 1 and all(records.fits(values, np.uint16) for values in channels):
        return channels
    return list(np.round(cloud.colour().T * 65535).astype(np.uint16))


def _quantisation(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scales and offsets: the finest power of ten, down to 1e-9, at which the cloud fits into 32-bit integers."""
    if not len(xyz):
        return np.full(3, 0.001), np.zeros(3)
    offsets = np.round((xyz.min(axis=0) + xyz.max(axis=0)) / 2)
    reach = np.maximum(abs(xyz - offsets).max(axis=0), 2.0)
    return 10.0 ** np.ceil(np.log10(reach / 2.1e9)), offsets


def _set_standard(
    points: laspy.PackedPointRecord, fields: Mapping[str, np.ndarray], shadow_misfits: bool = False
) -> dict[str, np.ndarray]:
    """Stores the fields for which the point format has a dimension, and returns the others."""
    dimensions = {field_key(item.name): item for item in list(points.point_format.standard_dimensions)[3:]}
    others = {}
    for name, values in fields.items():
        values = records.numeric(name, values)
        dimension = dimensions.pop(field_key(name), None)
        if dimension is None:
            others[name] = values
        elif not len(misfits := _misfits(values, dimension)):
            if len(values):
                points[dimension.name] = values.astype(dimension.dtype or np.uint8)
        elif shadow_misfits:
            others[SHADOW_PREFIX + dimension.name] = values
        else:
            raise InputError(
                f"{dimension.name} {misfits[0]} does not fit LAS point format {points.point_format.id}, which holds "
                f"{dimension.min} to {dimension.max}. Use other values, or convert the file to LAS 1.4, format 6 or up."
            )
    return others


def _misfits(values: np.ndarray, dimension: laspy.DimensionInfo) -> np.ndarray:
    if values.ndim > 1:
        return values
    if dimension.kind == laspy.DimensionKind.FloatingPoint:
        return values[:0] if records.fits(values, dimension.dtype) else values
    return values[~((values >= dimension.min) & (values <= dimension.max) & (values == np.round(values)))]


def _as_bytes(array: np.ndarray) -> np.ndarray:
    width = array.dtype.itemsize * int(np.prod(array.shape[1:]))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(len(array), width)


def _standard_bytes(points: laspy.PackedPointRecord) -> np.ndarray:
    return _as_bytes(points.array)[:, : points.point_format.num_standard_bytes]


def _stored_extras(points: laspy.PackedPointRecord, source: LasReader) -> Iterator[_Extra]:
    """The source's extra dimensions with their own descriptors, which carry scales and no-data values."""
    described = b"".join(vlr.record_data for vlr in source.header.vlrs if _identity(vlr) == _EXTRA_BYTES_RECORD)
    descriptors = [described[at : at + _DESCRIPTOR.size] for at in range(0, len(described), _DESCRIPTOR.size)]
    for index, dimension in enumerate(points.point_format.extra_dimensions):
        data = _as_bytes(points.array[dimension.name])
        rest = descriptors[index:]
        if rest and _name_in(rest[0]) == ascii_text(dimension.name):
            yield _Extra(dimension.name, rest[0], data)
            continue
        # Bytes that the first record leaves out need a descriptor now, or the new dimensions could not follow them.
        # laspy reads a count of 8 or more as flags, hence the pieces.
        note = " ".join(map(_name_in, rest)).encode()[:32]
        for start in range(0, data.shape[1], 7):
            name, piece = f"{dimension.name}{start // 7 or ''}", data[:, start : start + 7]
            yield _Extra(name, _DESCRIPTOR.pack(0, piece.shape[1], name.encode(), note), piece)


def _name_in(descriptor: bytes) -> str:
    return ascii_text(descriptor[4:36])


def _new_extras(fields: Mapping[str, np.ndarray]) -> list[_Extra]:
    extras = []
    for name, values in fields.items():
        parts = {name: values} if values.shape[1:] in ((2,), (3,)) else records.single_columns({name: values})
        for part_name, part in parts.items():
            if len(part_name.encode()) > 32 or part_name in ("X", "Y", "Z"):
                raise InputError(f"LAS needs field names of at most 32 bytes, other than X, Y, Z. Rename {name!r}.")
            data_type = _DATA_TYPES.index(part.dtype.name) + 1 + (10 * (part.shape[1] - 1) if part.ndim == 2 else 0)
            data = _as_bytes(part.astype(part.dtype.newbyteorder("<")))
            extras.append(_Extra(part_name, _DESCRIPTOR.pack(data_type, 0, part_name.encode(), b""), data))
    return extras


def _identity(vlr: laspy.VLR) -> tuple[str, int]:
    return vlr.user_id, vlr.record_id


def _output_header(template: laspy.LasHeader, extras: list[_Extra]) -> laspy.LasHeader:
    records.check_unique(extra.name for extra in extras)
    header = deepcopy(template)
    point_format = laspy.PointFormat(template.point_format.id)
    for index, extra in enumerate(extras):  # to laspy they are just bytes
        size = extra.data.shape[1]
        point_format.add_extra_dimension(laspy.ExtraBytesParams(f"extra{index}", f"{size}u1" if size > 1 else "u1"))
    # laspy cannot write 1.0, which has the layout of 1.1, nor a version that is too old for the point format.
    oldest = laspy.header.Version(1, _FIRST_MINOR_VERSION.get(point_format.id, 4))
    header.set_version_and_point_format(max(template.version, oldest), point_format)
    stale = (LASZIP_RECORD, _EXTRA_BYTES_RECORD)
    header.vlrs[:] = [vlr for vlr in template.vlrs if _identity(vlr) not in stale and vlr.user_id != "copc"]
    if extras:
        descriptors = b"".join(extra.descriptor for extra in extras)
        if len(descriptors) > 0xFFFF:
            raise InputError(f"LAS holds at most 341 extra fields, not {len(extras)}. Write .ply or .npz.")
        header.vlrs.append(laspy.VLR(*_EXTRA_BYTES_RECORD, "Extra Bytes Record", descriptors))
    header.system_identifier = ascii_text(header.system_identifier)
    header.generating_software = ascii_text(header.generating_software)
    header.start_of_waveform_data_packet_record = 0
    return header


def _write_points(
    stream: BinaryIO,
    template: laspy.LasHeader,
    chunks: Iterator[tuple[np.ndarray, list[_Extra]]],
    compress: bool,
    evlrs: Iterable[laspy.VLR] | None = None,
) -> None:
    first = next(chunks)
    header = _output_header(template, first[1])
    writer = laspy.LasWriter(stream, header, do_compress=compress, laz_backend=laz_backend(), closefd=False)
    channels: set[int] = set()
    for standard, extras in chain([first], chunks):
        data = np.concatenate([standard, *(extra.data for extra in extras)], axis=1)
        array = data.reshape(-1).view(header.point_format.dtype())
        points = laspy.PackedPointRecord(array, header.point_format)
        if compress and header.point_format.id in (9, 10):
            channels.update(np.unique(points["scanner_channel"][array["wavepacket_size"] > 0]).tolist())
        if len(channels) > 1:  # lazrs (seen in 0.8) does not give such packets back as they were
            raise InputError("compression would damage the waveform fields of its several channels. Write .las.")
        writer.write_points(points)
    if evlrs and header.version.minor >= 4:
        writer.write_evlrs(VLRList(evlrs))
    writer.close()


def _copy_evlrs(stream: BinaryIO, source: LasReader) -> None:
    """Appends the extended records in blocks, as waveforms can be larger than memory, and points the header at them."""
    evlrs = [record for record in source.evlrs if record.user != "copc"]
    first = stream.seek(0, 2)
    for record in evlrs:
        start = stream.seek(0, 2)
        records.copy_bytes(stream, source.path, range(record.start, record.data.stop))
        if record.start == source.header.start_of_waveform_data_packet_record:
            stream.seek(_WAVEFORM_OFFSET_AT)
            stream.write(struct.pack("<Q", start))
    if evlrs and source.header.version.minor >= 4:
        stream.seek(_EVLR_OFFSET_AT)
        stream.write(struct.pack("<QI", first, len(evlrs)))
