"""Arguments and options that several commands share."""

from typing import Annotated, Any

import typer

import distlbp
from distlbp.errors import DistlbpError


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help, show_default=False)


Source = Annotated[
    str, argument("SOURCE", "A folder of faces, a manifest, a Zarr stack or a faces store.")
]
Pattern = Annotated[
    str | None, option("--pattern", "PATTERN", "A folder's layout: '{subject}/{session}/*'.")
]
Where = Annotated[
    str | None, option("--where", "RULE", "Use only these faces: \"split == 'test'\".")
]
Settings = Annotated[
    list[str] | None, option("--set", "LABEL.KEY=VALUE", "Set a parameter. Repeatable.")
]
Masks = Annotated[
    list[str] | None,
    option("--mask", "NAME=RULE_OR_FILE", "Also count the cells of this mask. Repeatable."),
]
By = Annotated[
    list[str] | None, option("--by", "COLUMN", "Count errors for each group. Repeatable.")
]
SEED = option("--seed", "N", "Fixes every random choice; by default 0.")
NOISE = option("--noise", "SIGMA", "Add Gaussian noise, in grey levels.")
Detect = Annotated[bool, flag("--detect", "Find the face and its landmarks in each photo.")]
Detector = Annotated[
    str | None, option("--detector", "FILE", "Detect with these YuNet weights, not the hub's.")
]
SkipUnreadable = Annotated[
    bool, flag("--skip-unreadable", "Go on without images that cannot be used, and list them.")
]
AllowOverlap = Annotated[bool, flag("--allow-overlap", "Accept test subjects seen in training.")]
AssumeAligned = Annotated[
    bool, flag("--assume-aligned", "Accept faces aligned otherwise than the model's.")
]
ShowFaces = Annotated[bool, flag("--show-faces", "Put pictures of faces into the report.")]
Json = Annotated[bool, flag("--json", "Print JSON instead of a table.")]
Plugins = Annotated[
    list[str] | None,
    option("--plugin", "FILE_OR_MODULE", "Python that registers codes or methods. Repeatable."),
]


def load_plugins(plugins: list[str] | None) -> None:
    for plugin in plugins or ():
        distlbp.load_plugin(plugin)


def named_values(option_name: str, given: list[str] | None) -> dict[str, str]:
    """Split each NAME=VALUE."""
    values: dict[str, str] = {}
    for text in given or ():
        name, equals, value = (part.strip() for part in text.partition("="))
        # `a == b` and `a != b` are rules without a name.
        if not (name and equals) or value.startswith("=") or name.endswith(("!", "<", ">")):
            raise DistlbpError(f"{option_name} takes NAME=VALUE; got {text!r}.")
        if values.setdefault(name, value) != value:
            raise DistlbpError(f"{option_name} gives {name} twice.")
    return values
