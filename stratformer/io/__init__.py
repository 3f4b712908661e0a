"""Reads and writes point-cloud files."""

from stratformer.io.files import (
    READABLE_SUFFIXES,
    WRITABLE_SUFFIXES,
    copy_cloud,
    open_cloud,
    output_name,
    read_cloud,
    write_cloud,
)
from stratformer.io.reader import CloudReader
from stratformer.structures.cloud import PointCloud

__all__ = [
    "READABLE_SUFFIXES",
    "WRITABLE_SUFFIXES",
    "CloudReader",
    "PointCloud",
    "copy_cloud",
    "open_cloud",
    "output_name",
    "read_cloud",
    "write_cloud",
]
