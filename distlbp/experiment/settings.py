"""Everything that defines an experiment, from Python, the command line or a TOML file."""

import os
import shlex
import tomllib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from distlbp.errors import DistlbpError
from distlbp.evaluation.request import point_key
from distlbp.formats.files import text_lines
from distlbp.locations import Location, PathLike
from distlbp.parts import validated

#: The option of `distlbp run` for each field that takes several values.
REPEATED = {
    "plugins": "--plugin",
    "methods": "--method",
    "models": "--model",
    "embeddings": "--embeddings",
    "fuse": "--fuse",
    "settings": "--set",
    "sweeps": "--sweep",
    "masks": "--mask",
    "by": "--by",
    "quality": "--quality",
    "exclude": "--exclude",
    "seed": "--seed",
}


def _several(value: Any) -> Any:
    return [value] if isinstance(value, str) or not hasattr(value, "__iter__") else list(value)


def _swept(value: Any) -> Any:
    return (
        [each.strip() for each in value.split(";")] if isinstance(value, str) else _several(value)
    )


def _summed(value: Any) -> Any:
    return "+".join(map(str, value)) if isinstance(value, list | tuple) else value


def _path(value: Any) -> Location:
    """A dataset that a stage returned stands for its store."""
    path = getattr(value, "encoding", {}).get("source", value)
    if not isinstance(path, str | os.PathLike | Location):
        raise ValueError("must be a path")
    return Location.of(path)


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Several = BeforeValidator(_several)
Text = Annotated[str, BeforeValidator(_text)]
Path = Annotated[Location, PlainValidator(_path)]
ProtocolName = Annotated[
    Literal[
        "split",
        "holdout",
        "kfold",
        "pairs",
        "frgc-1",
        "frgc-2",
        "frgc-4",
        "feret",
        "cas-peal",
        "ijb-b",
        "ijb-c",
    ],
    BeforeValidator(lambda name: str(name).strip().lower()),
]


class Experiment(BaseModel):
    """The arguments of `run`, which describes them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    plugins: Annotated[tuple[Text, ...], Several] = ()
    methods: Annotated[tuple[str, ...], Several] | None = None
    models: dict[str, Path] | None = None
    embeddings: dict[str, Path] | None = None
    fuse: dict[str, Annotated[str, BeforeValidator(_summed)]] | None = None
    settings: dict[str, Any] | None = None
    sweeps: dict[str, Annotated[list[Any], BeforeValidator(_swept), Field(min_length=1)]] | None = (
        None
    )
    masks: dict[str, Text] | None = None
    by: Annotated[tuple[str, ...], Several] = ()
    far: Annotated[str, BeforeValidator(point_key)] | None = None
    threshold: Annotated[float, Field(allow_inf_nan=False)] | None = None
    calibrate: bool = False
    quality: Annotated[tuple[str, ...], Several] = ()
    gallery_sizes: bool = False
    exclude: Annotated[tuple[Text, ...], Several] = ()
    seed: Annotated[
        tuple[Annotated[int, Field(ge=0, lt=2**32)], ...], Several, Field(min_length=1)
    ] = (0,)
    protocol: ProtocolName | None = None
    pairs: Path | None = None
    pooling: Literal["scores", "features"] | None = None
    folds: Annotated[int, Field(ge=2)] = 10
    pattern: str | None = None
    detect: bool = False
    detector: Path | None = None
    frontalize: bool = False
    mesh: Path | None = None
    where: str | None = None
    min_images: int = 1
    template_size: Annotated[int, Field(ge=1)] = 1
    noise: float = 0.0
    skip_unreadable: bool = False
    allow_overlap: bool = False
    assume_aligned: bool = False
    store_scores: bool = True
    intervals: bool = True
    show_faces: bool = False

    def model_post_init(self, _: Any) -> None:
        name = self.protocol_name
        if (name == "pairs") != (self.pairs is not None):
            raise DistlbpError("The protocol 'pairs' needs `pairs`, and no other takes them.")
        if name not in ("split", "holdout", "kfold") and (self.where or self.min_images > 1):
            raise DistlbpError(
                f"The protocol {name} lists its own images, so `where` and "
                "`min_images` do not apply. Select cells with `masks`."
            )
        if self.template_size > 1 and name != "split":
            raise DistlbpError("`template_size` goes with the protocol split.")

    @property
    def protocol_name(self) -> str:
        return self.protocol or ("split" if self.pairs is None else "pairs")

    def command(self, source: PathLike, out: PathLike) -> str:
        """The command line that repeats this experiment."""
        words = ["distlbp", "run", str(Location.of(source)), "--out", str(Location.of(out))]
        for name, value in self:
            flag = REPEATED.get(name, f"--{name.replace('_', '-')}")
            if value == type(self).model_fields[name].default:
                continue
            if isinstance(value, bool):
                words.append(flag if value else f"--no-{flag[2:]}")
                continue
            if name == "sweeps":
                value = {key: ";".join(map(as_text, each)) for key, each in value.items()}
            elif name in ("plugins", "exclude"):
                value = [os.path.abspath(each) if _is_list(name, each) else each for each in value]
            if isinstance(value, Mapping):
                value = [f"{key}={as_text(each)}" for key, each in value.items()]
            words += [word for each in _several(value) for word in (flag, str(each))]
        return shlex.join(words)


def read_config(path: PathLike) -> dict[str, Any]:
    """The arguments of `run` that a TOML file gives. Paths in it are relative to it."""
    location = Location.of(path)
    try:
        given = tomllib.loads("".join(text_lines(location)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DistlbpError(f"{location} is not valid TOML: {error}") from None
    config = {key.lower().replace("-", "_"): value for key, value in given.items()}

    def beside(value: Any, must_exist: bool) -> Any:
        if not isinstance(value, str):
            return value
        is_absolute = "://" in value or os.path.isabs(os.path.expanduser(value))
        place = Location.of(value) if is_absolute else location.parent / value
        return value if must_exist and not place.exists() else str(place)

    for key, value in config.items():
        if key in ("pairs", "detector", "mesh"):
            config[key] = beside(value, False)
        elif key == "plugins":
            config[key] = [beside(each, True) for each in _several(value)]
        elif key == "exclude":
            config[key] = [
                beside(e, True) if str(e).endswith(".txt") else e for e in _several(value)
            ]
        elif key in ("masks", "models", "embeddings") and isinstance(value, dict):
            config[key] = {name: beside(each, key == "masks") for name, each in value.items()}
        elif key in ("settings", "sweeps") and isinstance(value, dict):
            config[key] = _flat(value)
    # The command line may yet add the pairs that a protocol needs.
    validated(Experiment, config | {"protocol": None}, f"{location}: ")
    return config


def path_of(source: object) -> Location | None:
    """None for a source that is an array or a table."""
    return Location.of(source) if isinstance(source, str | os.PathLike | Location) else None


def as_text(value: Any) -> str:
    is_list = hasattr(value, "__iter__") and not isinstance(value, str)
    return ",".join(map(str, value)) if is_list else str(value)


def _is_list(option: str, text: str) -> bool:
    """Whether a value names a file to read. An image to exclude goes by its path in the source."""
    return os.path.isfile(text) and (option == "plugins" or text.lower().endswith(".txt"))


def _flat(table: dict[str, Any]) -> dict[str, Any]:
    """TOML reads ``lbp-chi2.grid = 8`` as a table within the table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        )
    return flat
