"""A damaged file either reads or raises InputError."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts.fuzz.targets import SUFFIXES, exercise, seeds
from stratformer.io import write_cloud
from tests.io.clouds import survey_cloud

FINDINGS = {
    "a remark after the header.csv": b"x,y,z,5 # \r\n",
    "the only row is a damaged mark.csv": b";mkr,x,y,z,note,label\n#1,1.5,3\xff\xff,6,007,2\n",
    "a title settles the comma.csv": b"4 5 6.5 a b c d\n3 2,549 6\n",
    "no row is a point.csv": b'X;Y;Z;note\n1/5 2,5;3;a;b"\n4;\xff\xff;6;c\n',
}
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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [*SUFFIXES, "npy", "npz", "bin"])
def test_damaged_files(tmp_path, kind):
    path = tmp_path / f"a{SUFFIXES.get(kind, f'.{kind}')}"
    if kind in ("npy", "npz"):
        write_cloud(path, survey_cloud(3))
    whole = (
        seeds(kind, tmp_path)
        if kind in SUFFIXES
        else [path.read_bytes() if path.exists() else np.ones(8, "<f4").tobytes()]
    )

    @settings(max_examples=80)
    @given(st.sampled_from(whole), EDITS)
    def check(data, edits):
        for position, length, replacement, keep_size in edits:
            start = position % (len(data) + 1)
            data = data[:start] + replacement + data[start + (len(replacement) if keep_size else length) :]
        exercise(path, data)

    check()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FINDINGS)
def test_findings_of_the_fuzzer(tmp_path, name):
    exercise(tmp_path / name, FINDINGS[name])
