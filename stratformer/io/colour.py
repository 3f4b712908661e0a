"""Colour in the form that the programs reading a format expect."""

from collections.abc import Iterable

import numpy as np

from stratformer.structures.cloud import (
    CHANNELS,
    STORED_PREFIX,
    Fields,
    PointCloud,
    colour_fields,
    field_key,
    is_splat_colour,
    stored_colour,
    unpack_colour,
)


def with_channels(cloud: PointCloud) -> Fields:
    """The fields, with a packed or [N, 3] colour spread over red, green, blue (and alpha)."""
    fields, names = Fields(cloud.fields), colour_fields(cloud.fields)
    if len(names) != 1:
        return fields
    colour = fields.pop(names[0])
    if colour.ndim == 1:
        colour = unpack_colour(colour)[:, : len(field_key(names[0]))]
    return Fields({**dict(zip((*CHANNELS, "alpha"), colour.T, strict=False)), **fields})


def with_depth(cloud: PointCloud, dtype: type[np.unsignedinteger], keep_stored: bool) -> Fields:
    """The fields with red, green and blue of 8 or 16 bits, and with the values as stored if these would be lost."""
    fields = with_channels(cloud)
    if not cloud.has_colour:
        return fields
    names = colour_fields(fields)
    stored = {}
    if not is_splat_colour(names):  # a splat's coefficients stay as they are
        stored = {STORED_PREFIX + channel: fields.pop(name) for channel, name in zip(CHANNELS, names, strict=True)}
    channels = dict(zip(CHANNELS, _quantised(cloud, dtype).T, strict=True))
    return Fields({**channels, **fields, **(stored if keep_stored else {})})


def packed(fields: Fields) -> Fields:
    """Channels of 8 bits as PCL's one field."""
    if colour_fields(fields) == list(CHANNELS):
        red, green, blue = (fields.pop(channel).astype(np.uint32) for channel in CHANNELS)
        return Fields({"rgb": (red << 16 | green << 8 | blue).view(np.float32), **fields})
    return fields


def is_finer_than(dtype: type[np.unsignedinteger], chunks: Iterable[PointCloud]) -> bool:
    """Whether 8 or 16 bits would lose something: a level between theirs, or that a row has no colour."""
    for chunk in chunks:
        if not chunk.has_colour or is_splat_colour(colour_fields(chunk.fields)):
            return False
        stored, levels = stored_colour(chunk.fields), _quantised(chunk, dtype).astype(np.float64)
        if stored.dtype == np.uint8:
            return False
        kept = abs(levels * chunk.colour_scale / np.iinfo(dtype).max - stored) <= 1e-6 * chunk.colour_scale
        if dtype is np.uint8 and chunk.colour_scale == 65535:  # writers widen 8 bits by 257 or by 256
            kept |= levels * 256 == stored
        if not kept.all():
            return True
    return False


def _quantised(cloud: PointCloud, dtype: type[np.unsignedinteger]) -> np.ndarray:
    if dtype is np.uint8:
        return np.round(cloud.colour() * 255).astype(np.uint8)
    share = np.nan_to_num(stored_colour(cloud.fields).astype(np.float64)) / cloud.colour_scale
    return np.round(np.clip(share, 0, 1) * 65535).astype(np.uint16)
