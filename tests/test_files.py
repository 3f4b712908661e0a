import pytest

from stratformer._files import atomic_path, write_text


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    target = tmp_path / "new folder" / "é.txt"
    write_text(target, "old")
    with pytest.raises(OSError, match="disk full"), atomic_path(target) as partial:
        partial.write_text("half")
        raise OSError("disk full")
    assert list(target.parent.iterdir()) == [target]
    assert target.read_text() == "old"
