"""Names that a package imports only when they are used."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_names(package: str, **homes: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`, given each name's module below it."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find
