"""The class map of a folder: the user's own, completed from the labels found, or one made from those alone."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stratformer._yaml import load_yaml, parse_yaml
from stratformer.data.classes import ClassMap
from stratformer.data.inspection.summary import Labels
from stratformer.errors import InputError
from stratformer.structures.conventions import ASPRS_NAMES

_NO_CLASS_IN_LAS = (0, 7, 12, 18)  # never classified, noise, overlap
_ENTRY = re.compile(r"[\s,;]*([^=]+?)\s*=\s*(-?\d+(?:\s*,\s*-?\d+(?![^\s,;=]*=))*)(?=[\s,;]|$)[\s,;]*")
_USAGE = "Write it like 'ground=2 vegetation=3,4,5 building=6', or give a YAML file."


def parse_classes(words: Sequence[str]) -> ClassMap:
    """Reads ``name=code,code`` entries, or a YAML or JSON file with ``name: codes`` or the list of `data.classes`."""
    text = " ".join(words)
    if Path(text).suffix.lower() in (".yaml", ".yml", ".json") or text.startswith(("{", "[")):
        return _from_yaml(text)
    if not text or _ENTRY.sub("", text):
        raise InputError(f"Cannot read the class map {text!r}. {_USAGE}")
    entries = [{"name": name, "codes": list(map(int, codes.split(",")))} for name, codes in _ENTRY.findall(text)]
    return ClassMap.from_dict({"classes": entries})


def _from_yaml(text: str) -> ClassMap:
    content = parse_yaml(text, "--classes") if text.startswith(("{", "[")) else load_yaml(text)
    if isinstance(content, Mapping) and isinstance(content.get("data"), Mapping):  # an experiment
        content = content["data"]
    if not (isinstance(content, Mapping) and "classes" in content):
        content = {"classes": content}
    listed = content["classes"]
    if isinstance(listed, Mapping):
        by_name: dict[Any, Any] = dict(listed)
        if all(isinstance(key, int) for key in listed):  # code: name
            names = {code: str(name) for code, name in listed.items()}
            by_name = {name: [code for code in names if names[code] == name] for name in names.values()}
        listed = [{"name": name, "codes": codes} for name, codes in by_name.items()]
    return ClassMap.from_dict({"classes": listed, "ignore": content.get("ignore")})


def total_counts(files: Sequence[Labels]) -> Counter[int]:
    return sum((labels.counts for labels in files), Counter())


def complete_classes(
    given: ClassMap | None, train: Sequence[Labels], found: Sequence[Labels], is_asprs: bool
) -> ClassMap:
    """A map that covers every code in `found`. Classes and things follow from the `train` files unless `given`."""
    if given is not None:
        entries = given.to_dict()["classes"]
    else:
        codes = [code for code in total_counts(train) if code >= 0 and not (is_asprs and code in _NO_CLASS_IN_LAS)]
        names = ASPRS_NAMES if is_asprs else {}
        entries = [{"name": names.get(code, f"class {code}"), "codes": [code]} for code in sorted(codes)]
    if len(entries) < 2:
        raise InputError(
            f"Training needs at least two classes, but there are {len(entries)}; the training files hold the codes "
            f"{sorted(total_counts(train))}. Give --classes, or name another field with --label-field."
        )
    if given is None or not given.things:
        for entry in entries:
            entry["thing"] = _is_thing(entry["codes"], train)
    claimed = {code for entry in entries for code in entry["codes"]}
    # Other files of a survey may hold ASPRS's codes for "no class" even if these do not.
    ignore = {*total_counts(found), *(given.ignore if given else ()), *(_NO_CLASS_IN_LAS if is_asprs else ())} - claimed
    return ClassMap.from_dict({"classes": entries, "ignore": sorted(ignore)})


def _is_thing(codes: Sequence[int], files: Sequence[Labels]) -> bool:
    """Most of its points have an instance id, and not merely one that stands for "none" or for the whole class."""
    points = sum(labels.counts[code] for labels in files for code in codes)
    members = sum(labels.members[code] for labels in files for code in codes)
    several = any(len(labels.ids.get(code, ())) > 1 for labels in files for code in codes)
    none_is_negative = any(labels.members.total() < labels.counts.total() for labels in files)
    return 2 * members > points and (several or none_is_negative)


def class_counts(classes: ClassMap, files: Sequence[Labels]) -> list[int]:
    counts = total_counts(files)
    return [sum(counts[code] for code in codes) for codes in classes.codes]
