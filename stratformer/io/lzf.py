"""LZF decompression for PCD: python-lzf where it is installed, else plain Python (it has few wheels)."""

from __future__ import annotations

from stratformer.errors import InputError

try:
    import lzf as _library
except ImportError:
    _library = None

_MAX_RATIO = 88  # three bytes repeat at most 264


def decompress(packed: bytes, size: int) -> bytes:
    """The `size` bytes that `packed` stands for."""
    data = None
    if size <= _MAX_RATIO * len(packed):
        try:
            data = _library.decompress(packed, size) if _library else _decompress(packed, size)
        except (ValueError, IndexError):
            data = None
    if data is None or len(data) != size:
        raise InputError("its compressed data is damaged. Copy or export it again.")
    return data


def _decompress(packed: bytes, size: int) -> bytes | None:
    data, at = bytearray(), 0
    while at < len(packed) and len(data) <= size:
        control = packed[at]
        if control < 32:  # a run of literal bytes
            data += packed[at + 1 : at + control + 2]
            at += control + 2
            continue
        length = (control >> 5) + 2
        if length == 9:
            at += 1
            length += packed[at]
        distance = ((control & 31) << 8) + packed[at + 1] + 1
        at += 2
        if distance > len(data):
            return None
        start = len(data) - distance
        data += (data[start : start + length] * (length // distance + 1))[:length]  # a match may overlap its own output
    return bytes(data) if at == len(packed) else None
