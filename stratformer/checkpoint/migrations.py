"""Entry n of `MIGRATIONS` turns our part of a file of format n into that of format n + 1."""

from collections.abc import Callable
from typing import Any


def _name_the_backbone(content: dict[str, Any]) -> dict[str, Any]:
    arguments = content["model"]["arguments"]
    arguments["backbone"] = {"kind": "stratified", **arguments["backbone"]}
    return {**content, "trained_on": [], "lineage": [], "scores": {}}


MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _name_the_backbone}
