"""The fuzzer's seeds, and what must hold for any bytes: a file is refused by name, or read and copied whole."""

import struct
from pathlib import Path

import laspy
import numpy as np
import pyproj
from laspy.vlrs.vlrlist import VLRList

from stratformer.errors import InputError
from stratformer.io import copy_cloud, open_cloud, read_cloud

SUFFIXES = {"ply": ".ply", "pcd": ".pcd", "text": ".csv", "las": ".las"}
_PLY = (
    'ply\nformat {} 1.0\ncomment no data: {{"red": 2}}\nelement vertex 3\nproperty float x\nproperty float y\n'
    "property float z\nproperty uchar red\nelement face 2\nproperty list uchar int vertex_indices\nend_header\n"
)
_PCD = "FIELDS x y z h _\nSIZE 4 4 4 1 1\nTYPE F F F U U\nCOUNT 1 1 1 2 1\nWIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA {}\n"
_SEEDS = {
    "ply": [
        (_PLY.format("ascii") + "0 0 0 1\n1 0 -1.#IND 2\n0 1 0 3\n3 0 1 2\n4 0 1 2 0\n").encode(),
        _PLY.format("binary_big_endian").encode() + bytes(39) + struct.pack(">B3iB4i", 3, 0, 1, 2, 4, 0, 1, 2, 0),
    ],
    "pcd": [
        (_PCD.format("ascii") + "0 0 0 1 2 0\nnan 1 1 3 4 0\n").encode(),
        _PCD.format("binary").encode() + bytes(range(30)),
        _PCD.format("binary_compressed").encode() + struct.pack("<II", 5, 28) + bytes([0, 0, 224, 18, 0]),
    ],
    "text": [
        'Title\nX;Y;Z;note\n1,5;2,5;3;"a;b"\n4;5,25;6;c\n'.encode("utf-8-sig"),
        b"1.5 2 3 200 100 50\n4 5 6.5 1 2 3 # remark\n7 8 9 4 5 6\n",
        b'2\r\nmark,x,y,z,note,pred_label\r\n#1,1.5,2,3,"caf\xe9\r\nwall",1\r\n# gap\r\nA2,n/a,5,6,007,2\r\n',
    ],
}


def seeds(parser: str, folder: Path) -> list[bytes]:
    if parser != "las":
        return _SEEDS[parser]
    found = []
    for version, point_format, name in (
        ("1.2", 3, "a.las"),
        ("1.2", 1, "b.laz"),
        ("1.4", 7, "c.las"),
        ("1.4", 6, "d.laz"),
    ):
        las = laspy.create(point_format=point_format, file_version=version)
        las.add_extra_dim(laspy.ExtraBytesParams("tree", "i4", no_data=[7]))
        las.x = las.y = las.z = np.arange(3.0)
        if version == "1.4":
            las.evlrs = VLRList([laspy.VLR("mine", 7, "", b"data")])
        else:
            las.header.add_crs(pyproj.CRS(2154))
        las.write(folder / name)
        found.append((folder / name).read_bytes())
    return found


def exercise(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    copy = path.with_stem("copy")
    try:
        with open_cloud(path) as reader:
            cloud = reader.read()
            assert cloud.xyz.shape == (reader.num_points, 3)
            if cloud.has_colour:
                assert ((cloud.colour() >= 0) & (cloud.colour() <= 1)).all()
            labels = np.arange(len(cloud), dtype=np.int32)
            copy_cloud(reader, copy, {"pred_label": labels})
    except InputError as error:
        assert str(path.parent) in str(error)
        return
    again = read_cloud(copy)
    np.testing.assert_allclose(again.xyz, cloud.xyz, rtol=1e-6, atol=0)
    assert np.array_equal(again.fields["pred_label"], labels)
