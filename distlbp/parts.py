"""What every part of a method has: a name, a revision, checked parameters and a description."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, get_args, get_origin

import xarray as xr
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from distlbp.errors import DistlbpError

Settings = TypeVar("Settings", bound=BaseModel)

#: Views are cut from crops about 200 pixels high, so larger ones only cost memory.
Side = Annotated[int, Field(ge=1, le=512)]
Size = tuple[Side, Side]


class Exhibit(NamedTuple):
    """A matplotlib figure or a pandas table for the report. `name` goes into its file's name."""

    name: str
    title: str
    content: Any


class Part(BaseModel):
    """A code, a scoring or a method. Its fields are its parameters, set as values or as text."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: ClassVar[str]
    #: Raise it when the same parameters would give other results, so that stores recompute. None
    #: for a plug-in that was registered without one.
    revision: ClassVar[int | None] = 1
    #: Earlier revisions whose models still open, each with the parameters that make this class
    #: encode as that revision did.
    earlier_revisions: ClassVar[dict[int, dict[str, Any]]] = {}

    def describe(self, model: xr.Dataset) -> Iterator[str | Exhibit]:
        """Sentences, figures and tables on what this part of a model learnt."""
        yield from ()

    def require(self, parameter: str, condition: object, needed: str) -> None:
        """Unless `condition` holds, say that `parameter` must be `needed`. For validation."""
        if not condition:
            raise ValueError(f"{parameter} must be {needed}; got {getattr(self, parameter)!r}")

    @field_validator("*", mode="before")
    @classmethod
    def _parse_text(cls, value: Any, field: ValidationInfo) -> Any:
        """Read ``8x8`` and ``3,9``, one number for a pair, and a choice in any letter case."""
        hint = cls.model_fields[str(field.field_name)].annotation
        if get_origin(hint) is Literal and isinstance(value, str):
            choices = {str(choice): choice for choice in get_args(hint)}
            return choices.get(value.strip().lower(), value)
        if get_origin(hint) is not tuple:
            return value.strip() if isinstance(value, str) else value
        if isinstance(value, str):
            value = re.findall(r"[^\s,;x×()\[\]]+", value.lower())
        items = list(value) if hasattr(value, "__iter__") else [value]
        has_fixed_length = get_args(hint)[-1] is not Ellipsis
        if has_fixed_length and len(items) == 1:
            return items * len(get_args(hint))
        return items


def defaults(kind: type[BaseModel]) -> dict[str, Any]:
    """The default of each field of a pydantic model."""
    return {name: field.default for name, field in kind.model_fields.items()}


def validated(kind: type[Settings], values: Mapping[str, Any], prefix: str = "") -> Settings:
    """Make a pydantic model, or raise the first fault in one line that starts with `prefix`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
    key = ".".join(part for part in fault["loc"] if isinstance(part, str))
    # Pydantic's "Input should be a valid integer, unable to..." becomes "must be a valid integer".
    needed = re.sub(r"^\w+ should", "must", fault["msg"].removeprefix("Value error, "))
    needed = re.sub(r", (unable|got) .*| after validation.*| or instance of .*", "", needed)
    if fault["type"] == "extra_forbidden":
        needed = f"is unknown. Choose from {', '.join(kind.model_fields)}"
    elif fault["type"] == "missing":
        needed = "is missing"
    elif not isinstance(fault["input"], Mapping):
        needed += f"; got {fault['input']!r}"
    problem = f"{key} {needed}".strip()
    raise DistlbpError(f"{prefix}{problem}.")
