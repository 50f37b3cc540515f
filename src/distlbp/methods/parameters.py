"""Turning `--set` text, TOML and JSON values into a method's typed parameters."""

import math
import re
from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from distlbp.errors import DistlbpError
from distlbp.methods.base import Method

SomeMethod = TypeVar("SomeMethod", bound=Method)

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def configure(
    method: type[SomeMethod], settings: Mapping[str, Any], start: Mapping[str, Any] | None = None
) -> SomeMethod:
    """Build a method from its defaults or `start`, then any `preset`, then the other settings."""
    given = {key.strip().lower().replace("-", "_"): value for key, value in settings.items()}
    if (preset := given.pop("preset", None)) is not None:
        if not isinstance(preset, str) or preset not in method.presets:
            known = ", ".join(method.presets) or "none"
            raise DistlbpError(f"{method.name} has no preset {preset!r}. Its presets: {known}.")
        given = {**method.presets[preset], **given}
    hints = get_type_hints(method)
    names = sorted(field.name for field in fields(method))
    typed = {}
    for name, value in {**(start or {}), **given}.items():
        if name not in names:
            raise DistlbpError(
                f"{method.name} has no parameter {name!r}. Its parameters: {', '.join(names)}."
            )
        try:
            typed[name] = _convert(value, hints[name])
        except (ValueError, TypeError, KeyError):
            raise DistlbpError(
                f"{method.name}.{name} must be {_describe(hints[name])}; got {value!r}."
            ) from None
    return method(**typed)


def _convert(value: Any, hint: Any) -> Any:
    if get_origin(hint) is tuple:
        if isinstance(value, str):
            value = re.findall(r"[^\s,;x×()\[\]]+", value.lower())
        items = list(value) if hasattr(value, "__iter__") else [value]
        kinds = get_args(hint)
        if kinds[-1] is not Ellipsis:
            items = items * len(kinds) if len(items) == 1 else items
            if len(items) != len(kinds):
                raise ValueError
        return tuple(_convert(item, kinds[0]) for item in items)
    if get_origin(hint) is Literal:
        return {option: option for option in get_args(hint)}[str(value).strip().lower()]
    if hint is bool:
        return _BOOLEANS[str(value).strip().lower()]
    if hint is int and not isinstance(value, str | Integral):
        raise TypeError
    if hint is float and not math.isfinite(float(value)):
        raise ValueError
    return hint(value)


def _describe(hint: Any) -> str:
    if get_origin(hint) is tuple:
        kinds = get_args(hint)
        numbers = "whole numbers" if kinds[0] is int else "numbers"
        return f"{numbers} such as 3,9" if kinds[-1] is Ellipsis else f"two {numbers} such as 8x8"
    if get_origin(hint) is Literal:
        return f"one of {', '.join(get_args(hint))}"
    return {bool: "true or false", int: "a whole number", float: "a number"}[hint]
