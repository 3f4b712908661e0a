import pytest

import stratformer
from stratformer.cli.main import main


def test_help_lists_commands_that_all_have_their_own_help(capsys):
    assert main(["--help"]) == 0
    listed = capsys.readouterr().out.partition("commands:\n")[2].partition("\n\n")[0]
    commands = [line.split()[0] for line in listed.splitlines()]
    assert {"train", "evaluate", "predict", "doctor"} <= set(commands)
    for command in commands:
        try:
            status = main([command, "--help"])
        except SystemExit as stop:
            status = stop.code
        assert status == 0 and f"stratformer {command}" in capsys.readouterr().out


def test_version(capsys):
    assert main(["--version"]) == 0
    assert stratformer.__version__ in capsys.readouterr().out


@pytest.mark.parametrize(("argv", "expected"), [([], "usage:"), (["trian"], "'train'"), (["train"], "experiment=demo")])
def test_an_incomplete_command_fails_with_a_hint(capsys, argv, expected):
    assert main(argv) == 2
    assert expected in capsys.readouterr().err


def test_a_switch_brings_the_traceback_back(monkeypatch):
    monkeypatch.setenv("STRATFORMER_TRACEBACK", "1")
    with pytest.raises(ValueError, match="no command"):
        main(["trian"])
