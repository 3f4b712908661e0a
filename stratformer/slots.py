"""How a part is chosen: a built-in one as `{kind: NAME, ...}`, a user's own as `{_target_: module.Class, ...}`.

Only a `_target_` imports what a config or a file names. `require_consent` is the gate for those from a checkpoint.
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stratformer.errors import InputError
from stratformer.settings import in_section, map_leaves, reject_unknown, require

KIND, TARGET = "kind", "_target_"


@dataclass(frozen=True)
class Slot:
    """A place for a part.

    Attributes:
        section: where a config describes the part, such as "model.backbone".
        kinds: each built-in part's "module:name". Stored data holds only the keys, so the code is free to move.
        default: the kind of a description that names none.
        inherited: settings that a config lays every part over. A class need not take one that still has this value.
    """

    section: str
    kinds: Mapping[str, str] = field(default_factory=dict)
    default: str | None = None
    inherited: Mapping[str, Any] = field(default_factory=dict)

    def locate(self, description: Mapping[str, Any]) -> Callable[..., Any]:
        """The class that `description` names. A `_target_` wins over the kind that it was laid over."""
        example = f"{self.section}.{TARGET}=my_module.MyClass"
        require(isinstance(description, Mapping), f"{self.section} is a group of settings, not {description!r}.")
        if (target := description.get(TARGET)) is None:
            kind = description.get(KIND, self.default)
            choices = f"{self.section}.{KIND}={kind} is not one of {', '.join(self.kinds)}. " if self.kinds else ""
            require(kind in tuple(self.kinds), f"{choices}Name a class of your own as in {example}.")
            return pkgutil.resolve_name(self.kinds[kind])
        try:
            return pkgutil.resolve_name(str(target))
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"{self.section}.{TARGET}={target} cannot be imported: {error}. "
                "Put its file in the working folder, add its folder to PYTHONPATH, or install its package."
            ) from error

    def build(self, description: Mapping[str, Any], /, *positional: Any, **given: Any) -> Any:
        """Call the part's class with what the framework gives it and the description's other entries."""
        target = self.locate(description)
        # A network without a constructor of its own seems to take anything.
        constructors = [base.__name__ for base in getattr(target, "__mro__", ()) if "__init__" in vars(base)]
        signature = inspect.Signature() if constructors == ["Module", "object"] else inspect.signature(target)
        arguments = {key: value for key, value in description.items() if key not in (KIND, TARGET)} | given
        for key in (arguments.keys() & self.inherited.keys()) - signature.parameters.keys():
            if arguments[key] == self.inherited[key]:
                del arguments[key]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            laid_over = sorted(arguments.keys() & self.inherited.keys() - signature.parameters.keys())
            require(
                not laid_over,
                f"{target.__name__} does not take {', '.join(laid_over)}, which the config sets. Add the argument, or "
                + " ".join(f"'~{self.section}.{key}'" for key in laid_over),
            )
            reject_unknown(arguments.keys() - given.keys(), signature.parameters, self.section)
        try:
            signature.bind(*positional, **arguments)
        except TypeError as error:
            raise InputError(f"{self.section} cannot be built as {target.__name__}: {error}.") from error
        with in_section(self.section):
            return target(*positional, **arguments)


def own_classes(description: Any) -> list[str]:
    """Every `_target_` at any depth of `description`."""
    if isinstance(description, Mapping):
        own = [] if description.get(TARGET) is None else [str(description[TARGET])]
        return own + own_classes(list(description.values()))
    if isinstance(description, list | tuple):
        return [name for value in description for name in own_classes(value)]
    return []


def require_consent(description: Any, allow_import: bool) -> None:
    """Refuse a stored description that would import a class, unless the user allows it."""
    if (names := dict.fromkeys(own_classes(description))) and not allow_import:
        raise InputError(
            f"it is built from {', '.join(names)}, and importing that runs its code. If you trust this file, allow it: "
            "`--allow-import`, `allow_import=true` (train and evaluate) or `allow_import=True`."
        )


def plain(value: Any) -> Any:
    """A copy made of dicts and lists, which a checkpoint can hold whatever containers the caller used."""
    return map_leaves(lambda leaf, _: leaf.tolist() if hasattr(leaf, "tolist") else leaf, value)
