"""Writes docs/reference.md from the commands' parsers, the comments in configs/ and the docstrings."""

import argparse
import contextlib
import inspect
import json
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import yaml

from stratformer import layers, metrics, ops
from stratformer.cli.main import _COMMANDS, main
from stratformer.data import LengthBucketSampler
from stratformer.data.augment.pipeline import AUGMENTATIONS
from stratformer.data.features.base import FEATURES
from stratformer.inference import InstanceSettings

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "reference.md"
# Section: (the key under which they are composed, the file, the part of it).
CONFIGS = {
    "Training settings": [("", "train", ""), ("trainer.", "trainer/cpu", ""), ("logger.", "logger/wandb", "")],
    "Optimisers and schedules": [
        *(("optimizer.", f"optimizer/{name}", "") for name in ("adamw", "sgd")),
        ("schedule.", "schedule/one_cycle", ""),
    ],
    "Data settings": [
        ("data.", "data/folder", ""),
        *(("data.", f"data/{name}", "dataset.") for name in ("demo", "s3dis", "scannet", "nuscenes", "pointcept")),
    ],
    "Model settings": [
        *(("model.backbone.", f"model/backbone/{name}", "") for name in ("small", "ptv3")),
        ("", "model/panoptic", ""),
    ],
    "Evaluation settings": [("", "evaluate", "")],
}


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def command(name: str) -> Iterator[str]:
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as asked,
        contextlib.suppress(SystemExit),
    ):
        main([name, "--help"])
    yield f"### `stratformer {name}`\n\nUse it to {_COMMANDS[name][1]}."
    parser, rows = asked.call_args.args[0], []
    titles = {action: group.title for group in parser._action_groups[2:] for action in group._group_actions}
    for action in parser._actions:
        if action.dest != "help" and action.help != argparse.SUPPRESS:
            value = "" if action.nargs == 0 else action.metavar or "|".join(action.choices or [action.dest.upper()])
            spelling = f"{', '.join(action.option_strings)} {value}{' ...' * (action.nargs in ('+', '*'))}".strip()
            meaning = action.help % vars(action) if action.help else titles.get(action, "")
            rows.append((f"`{spelling}`", meaning.replace("<", "&lt;").replace("*", r"\*")))
    yield table(("argument", "meaning"), rows)


def commented(node: Any, lines: list[str], path: str = "") -> Iterator[tuple[str, str, str]]:
    """The key, the value as typed and the comment of each setting that has a comment."""
    for key, value in node.value:
        setting, _, comment = lines[key.start_mark.line].partition("  # ")
        if comment:
            yield path + key.value, setting.partition(":")[2].strip(), comment
        if isinstance(value, yaml.MappingNode) and not value.flow_style:
            yield from commented(value, lines, f"{path}{key.value}.")


def config(prefix: str, name: str, part: str) -> str:
    text = (ROOT / "configs" / f"{name}.yaml").read_text(encoding="utf-8")
    rows = [
        (f"`{prefix}{key}`", value and f"`{value}`", comment)
        for key, value, comment in commented(yaml.compose(text), text.splitlines())
        if key.startswith(part)
    ]
    return f"From `configs/{name}.yaml`:\n\n{table(('key', 'default', 'meaning'), rows)}"


def described(part: Any) -> tuple[str, dict[str, str]]:
    """A docstring's prose, and the entries of its `Args` or `Attributes`."""
    prose, *entries = re.split(r"\n(?:Args|Attributes):|\n {4}(?=\w+: )", inspect.getdoc(part) or "")
    pairs = (" ".join(entry.split()).partition(": ") for entry in entries if entry)
    return " ".join(prose.split()).replace("``", "`"), {name: text for name, _, text in pairs}


def defaults(part: Any) -> dict[str, str]:
    """Each setting's default as YAML spells it; a required one has none."""
    return {
        name: "required" if p.default is p.empty else json.dumps(p.default).replace('"', "").replace("Infinity", ".inf")
        for name, p in inspect.signature(part).parameters.items()
    }


def settings(prefix: str, part: Any) -> str:
    meanings = described(part)[1]
    rows = [(f"`{prefix}{name}`", f"`{value}`", meanings[name]) for name, value in defaults(part).items()]
    return table(("key", "default", "meaning"), rows)


def kinds(targets: Mapping[str, str]) -> str:
    parts = {name: pkgutil.resolve_name(target) for name, target in targets.items()}
    rows = [
        (f"`{name}`", ", ".join(f"`{key}: {value}`" for key, value in defaults(part).items()), described(part)[0])
        for name, part in parts.items()
    ]
    return table(("name", "settings", "meaning"), rows)


def documented(name: str, part: Any) -> Iterator[str]:
    """A function, or a class with those of its own public methods that have a docstring."""
    yield f"### `{name}`"
    own = [key for key in vars(part) if key[0] != "_"] if inspect.isclass(part) else []
    methods = {f"{name}.{key}": member for key in own if inspect.isroutine(member := getattr(part, key))}
    for title, member in {name: part, **methods}.items():
        if member.__doc__:
            public = (p for p in inspect.signature(member).parameters.values() if not re.match("_|self$", p.name))
            signature = inspect.Signature([p.replace(annotation=p.empty) for p in public])
            yield f"`{title}{signature}`\n\n```text\n{inspect.getdoc(member)}\n```"


def sections() -> Iterator[str]:
    yield "## Commands"
    for name in _COMMANDS:
        yield from command(name)
    for title, sources in CONFIGS.items():
        yield f"## {title}"
        yield from (config(*source) for source in sources)
    yield "## Instance settings"
    yield settings("instances.", InstanceSettings)
    yield "## Features\n\nAn entry of `data.features` is `NAME`, `NAME:FIRST_SETTING` or `{kind: NAME, SETTING: ...}`."
    yield kinds(FEATURES.kinds)
    yield "## Augmentations\n\nThese are the keys of `data.augment`, in the order in which they run."
    yield kinds(AUGMENTATIONS)
    yield "### Pasting"
    yield settings("data.augment.paste.", pkgutil.resolve_name(AUGMENTATIONS["paste"]))
    for title, module in {"Ops": ops, "Layers": layers, "Metrics": metrics}.items():
        yield f"## {title}\n\nImport these from `{module.__name__}`."
        for name in module.__all__:
            yield from documented(name, getattr(module, name))
    yield "## Sampler\n\nImport this from `stratformer.data`."
    yield from documented("LengthBucketSampler", LengthBucketSampler)


def page() -> str:
    body = "\n\n".join(sections())
    titles = re.findall(r"^## (.*)", body, re.MULTILINE)
    contents = "\n".join(f"- [{title}](#{title.lower().replace(' ', '-')})" for title in titles)
    return f"# Reference\n\n`make reference` generates this page from the code.\n\n{contents}\n\n{body}\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
