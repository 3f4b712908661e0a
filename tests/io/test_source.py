"""Files that change while they are read, and signals that arrive meanwhile."""

import os
import signal

import lazrs
import numpy as np
import pytest

from stratformer.errors import InputError
from stratformer.io import copy_cloud, open_cloud, read_cloud, write_cloud
from tests.io.clouds import survey_cloud

SUFFIXES = [".las", ".laz", ".ply", ".pcd", ".csv", ".npz"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_replaced_file_is_read_as_it_was_and_never_overwritten(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_cloud(path, survey_cloud())
    reader = open_cloud(path)
    before = reader.read().xyz
    copy_cloud(path, path, {"pred_label": np.ones(50, np.int32)})  # by a second run, which was faster
    theirs = path.read_bytes()
    assert np.array_equal(reader.read().xyz, before)
    with pytest.raises(InputError, match=f"a{suffix}: it changed"):
        copy_cloud(reader, path, {"pred_label": np.zeros(50, np.int32)})
    assert path.read_bytes() == theirs
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("keeps_time", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_edit_during_a_copy_leaves_no_output(tmp_path, suffix, keeps_time):
    path = tmp_path / f"a{suffix}"
    write_cloud(path, survey_cloud())
    old = path.stat()

    def edit(chunk, _rows):
        while path.stat().st_ctime_ns == old.st_ctime_ns:  # file times are coarse
            path.write_bytes(path.read_bytes())
        if keeps_time:
            os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
        return {"pred_label": np.zeros(len(chunk), np.int32)}

    with pytest.raises(InputError, match="changed"):
        copy_cloud(path, tmp_path / f"out{suffix}", edit)
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("kind", ["Compressor", "Decompressor"])
def test_ctrl_c_within_lazrs_stays_an_interrupt(tmp_path, monkeypatch, kind):
    write_cloud(tmp_path / "a.laz", survey_cloud())

    class Interrupted:
        """The signal is handled as soon as lazrs calls back into Python."""

        def __init__(self, stream):
            self.stream = stream

        def __getattr__(self, name):
            if name not in ("write", "read", "readinto"):
                return getattr(self.stream, name)
            return lambda *_: signal.raise_signal(signal.SIGINT)

    for name in (f"LasZip{kind}", f"ParLasZip{kind}"):
        real = getattr(lazrs, name)
        monkeypatch.setattr(lazrs, name, lambda stream, *rest, real=real: real(Interrupted(stream), *rest))
    with pytest.raises(KeyboardInterrupt):
        write_cloud(tmp_path / "b.laz", read_cloud(tmp_path / "a.laz"))
    assert os.listdir(tmp_path) == ["a.laz"]
