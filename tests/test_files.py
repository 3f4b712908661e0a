import os
import signal
import subprocess
import sys

import pytest

from stratformer._files import atomic_path, check_output, write_text
from stratformer.errors import InputError

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and permissions")


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    target = tmp_path / "new folder" / "é.txt"
    write_text(target, "old")
    with pytest.raises(OSError, match="disk full"), atomic_path(target) as partial:
        partial.write_text("half")
        raise OSError("disk full")
    with pytest.raises(InputError, match="exists"), atomic_path(target, lambda _: check_output(target)) as partial:
        partial.write_text("whole")
    assert list(target.parent.iterdir()) == [target]
    assert target.read_text() == "old"


@posix
@pytest.mark.parametrize("mode", [0o600, 0o444, 0o666])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    write_text(tmp_path / "a", "old")
    (tmp_path / "a").chmod(mode)
    write_text(tmp_path / "a", "new")
    assert (tmp_path / "a").stat().st_mode & 0o777 == mode


@posix
def test_sigterm_leaves_no_partial_file(tmp_path):
    program = (
        "import signal, sys; from stratformer._files import atomic_path\n"
        "with atomic_path(sys.argv[1]) as partial: partial.write_text('half'); signal.raise_signal(signal.SIGTERM)"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "a"]).returncode == -signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_ctrl_c_stays_ctrl_c_when_a_library_renames_it(tmp_path):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores the signal.
    try:
        with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "a"):
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt as error:
                raise OSError("Is the disk full?") from error
    finally:
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def test_outputs_that_cannot_be_written_are_named(tmp_path):
    (tmp_path / "file").touch()
    check_output(tmp_path / "new" / "a")
    check_output(tmp_path / "file", overwrite=True)
    for path, message in [("file", "--overwrite"), ("file/sub/a", "folder .*sub cannot be written"), (".", "a folder")]:
        with pytest.raises(InputError, match=message):
            check_output(tmp_path / path)
    assert os.listdir(tmp_path) == ["file"]
