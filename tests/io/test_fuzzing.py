"""A damaged file either reads or raises InputError."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stratformer.errors import InputError
from stratformer.io import copy_cloud, open_cloud, write_cloud
from tests.io.clouds import survey_cloud

PLY = (
    "ply\nformat {} 1.0\nelement vertex 3\nproperty float x\nproperty float y\nproperty float z\nproperty uchar red\n"
    "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
)
PCD = "FIELDS x y z h\nSIZE 4 4 4 1\nTYPE F F F U\nCOUNT 1 1 1 2\nWIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA {}\n"
SEEDS = {
    "ascii.ply": (PLY.format("ascii") + "0 0 0 1\n1 0 0 2\n0 1 0 3\n3 0 1 2\n4 0 1 2 0\n").encode(),
    "mesh.ply": PLY.format("binary_big_endian").encode()
    + bytes(39)
    + struct.pack(">B3iB4i", 3, 0, 1, 2, 4, 0, 1, 2, 0),
    "ascii.pcd": (PCD.format("ascii") + "0 0 0 1 2\nnan 1 1 3 4\n").encode(),
    "packed.pcd": PCD.format("binary_compressed").encode() + struct.pack("<II", 5, 28) + bytes([0, 0, 224, 18, 0]),
    "european.csv": 'Title\nX;Y;Z;note\n1,5;2,5;3;"a;b"\n4;5,25;6;c\n'.encode("utf-8-sig"),
    "plain.xyz": b"1.5 2 3 200 100 50\n4 5 6.5 1 2 3\n7 8 9 4 5 6\n",
    "kitti.bin": np.ones(8, "<f4").tobytes(),
}
WRITTEN = ("written.las", "written.laz", "written.pcd", "written.pts", "written.npy", "written.npz")
TOKENS = [
    b"",
    b"0",
    b"-1",
    b"99999999999",
    b"1e999",
    b" ",
    b"\n",
    b",",
    b'"',
    b"#",
    b"\0",
    b"\xff\xff\xff\x7f",
    b"list ",
]
EDITS = st.lists(
    st.tuples(st.integers(0, 4095), st.integers(0, 4), st.sampled_from(TOKENS) | st.binary(max_size=4), st.booleans()),
    min_size=1,
    max_size=3,
)


def seed_bytes(name, folder):
    if name in SEEDS:
        return SEEDS[name]
    write_cloud(folder / name, survey_cloud(3))
    return (folder / name).read_bytes()


def read_damaged(path, data, edits):
    for position, length, replacement, keep_size in edits:
        start = position % (len(data) + 1)
        data = data[:start] + replacement + data[start + (len(replacement) if keep_size else length) :]
    path.write_bytes(data)
    try:
        reader = open_cloud(path)
        cloud = reader.read()
        assert cloud.xyz.shape == (reader.num_points, 3)
        if cloud.has_colour:
            assert ((cloud.colour() >= 0) & (cloud.colour() <= 1)).all()
        copy_cloud(reader, path.with_stem("copy"), {"pred_label": np.zeros(len(cloud), np.int32)})
    except InputError as error:
        assert str(path.parent) in str(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*SEEDS, *WRITTEN])
def test_damaged_files(tmp_path, name):
    data = seed_bytes(name, tmp_path)
    (tmp_path / name).write_bytes(data)
    assert open_cloud(tmp_path / name).num_points

    @settings(max_examples=60, deadline=None)
    @given(EDITS)
    def check(edits):
        read_damaged(tmp_path / name, data, edits)

    check()
