"""Everything that defines an experiment, from Python, the command line or a TOML file."""

import os
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from distlbp.errors import DistlbpError, check_seed
from distlbp.formats.files import text_lines
from distlbp.locations import Location, PathLike
from distlbp.methods import make_method
from distlbp.methods.base import Method
from distlbp.stages.embeddings import Embeddings

DEFAULT_METHODS = ("mblbp-boost", "lbp-chi2")
PROTOCOLS = (
    "split",
    "holdout",
    "kfold",
    "pairs",
    "frgc-1",
    "frgc-2",
    "frgc-4",
    "feret",
    "cas-peal",
)
_FILES = ("pairs", "detector")


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """
    Parameters
    ----------
    methods : names of the methods to compare
    embeddings : by name, another model's ``.npy`` file or Zarr array, with a row for each image of
        the manifest; compared by cosine
    settings : parameters by ``"METHOD.KEY"``; a bare ``"KEY"`` is for every method
    masks : by name, a rule or the path of a BEE mask file
    protocol : one of `PROTOCOLS`; by default ``pairs`` if there are pairs, and else ``split``
    pairs : a list of pairs in LFW's format
    folds : the number of folds of ``kfold``
    pattern : takes columns from a folder's paths, as in ``'{subject}/{session}/*'``
    detect, detector : find the faces in plain photos, as `ingest` does
    where : a rule; only the faces that it selects take part
    min_images : leave out subjects with fewer images
    template_size : under ``split``, make templates of so many images of each test subject
    by : metadata columns for whose groups errors are counted
    noise : the deviation, in grey levels, of Gaussian noise added to every face
    seed : fixes the split, the folds, the noise, training and the confidence intervals
    skip_unreadable : go on without images that cannot be used, and list them
    allow_overlap : let subjects be in both training and test
    store_scores : if false, evaluate straight from the features
    intervals : give confidence intervals and compare the methods
    show_faces : put pictures of the worst errors into the report
    """

    methods: Sequence[str] = DEFAULT_METHODS
    embeddings: Mapping[str, PathLike] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    masks: Mapping[str, str] = field(default_factory=dict)
    protocol: str | None = None
    pairs: PathLike | None = None
    folds: int = 10
    pattern: str | None = None
    detect: bool = False
    detector: PathLike | None = None
    where: str | None = None
    min_images: int = 1
    template_size: int = 1
    by: Sequence[str] = ()
    noise: float = 0.0
    seed: int = 0
    skip_unreadable: bool = False
    allow_overlap: bool = False
    store_scores: bool = True
    intervals: bool = True
    show_faces: bool = False

    def __post_init__(self) -> None:
        for name in ("methods", "by"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        if self.protocol_name not in PROTOCOLS:
            raise DistlbpError(
                f"There is no protocol {self.protocol!r}. Choose from {', '.join(PROTOCOLS)}."
            )
        if (self.protocol_name == "pairs") != (self.pairs is not None):
            raise DistlbpError("The protocol `pairs` and --pairs FILE go together.")
        if self.protocol_name not in ("split", "holdout", "kfold") and (
            self.where or self.min_images > 1
        ):
            raise DistlbpError(
                f"The protocol {self.protocol_name} lists its own images, so --where and "
                "--min-images do not apply. Select cells with --mask."
            )
        if self.template_size < 1 or (self.template_size > 1 and self.protocol_name != "split"):
            raise DistlbpError("--template-size takes a positive number, under the protocol split.")
        if self.folds < 2:
            raise DistlbpError(f"Cross-validation needs at least 2 folds; got {self.folds}.")
        check_seed(self.seed)
        self.contenders()

    @property
    def protocol_name(self) -> str:
        return (self.protocol or ("split" if self.pairs is None else "pairs")).strip().lower()

    def configured_methods(self) -> list[Method]:
        return configure_methods(self.methods, self.settings)

    def imported(self) -> list[Embeddings]:
        return [Embeddings(Location.of(file), name) for name, file in self.embeddings.items()]

    def contenders(self) -> list[Method | Embeddings]:
        return [*self.configured_methods(), *self.imported()]

    def command(self, source: PathLike, out: PathLike) -> str:
        """The command line that repeats this experiment."""
        words = ["distlbp", "run", str(Location.of(source)), "--out", str(Location.of(out))]
        repeated = {
            "--method": self.methods,
            "--embeddings": [f"{each.name}={each.location}" for each in self.imported()],
            "--set": [f"{key}={_as_text(value)}" for key, value in self.settings.items()],
            "--mask": [f"{name}={os.fspath(mask)}" for name, mask in self.masks.items()],
            "--by": self.by,
        }
        words += [word for flag, values in repeated.items() for v in values for word in (flag, v)]
        for option in fields(self):
            value, flag = getattr(self, option.name), option.name.replace("_", "-")
            if (
                option.name in ("methods", "embeddings", "settings", "masks", "by")
                or value == option.default
            ):
                continue
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words += [f"--{flag}", str(Location.of(value) if flag in _FILES else value)]
        return shlex.join(words)


def configure_methods(names: Sequence[str], settings: Mapping[str, Any]) -> list[Method]:
    by_method: dict[str, dict[str, Any]] = {make_method(name).name: {} for name in names}
    if not by_method:
        raise DistlbpError("Name at least one method.")
    # A setting for one method overrides a bare one, in whatever order they came.
    for key in sorted(settings, key=lambda key: "." in key):
        method, _, parameter = key.rpartition(".")
        for name in [make_method(method).name] if method else by_method:
            if name not in by_method:
                raise DistlbpError(f"{key} is set, but {name} is not run. Add --method {name}.")
            by_method[name][parameter] = settings[key]
    return [make_method(name, chosen) for name, chosen in by_method.items()]


def read_config(path: PathLike) -> dict[str, Any]:
    """The fields of `Experiment` that a TOML file gives. Paths in it are relative to it."""
    location = Location.of(path)
    try:
        given = tomllib.loads("".join(text_lines(location)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DistlbpError(f"{location} is not valid TOML: {error}") from None
    config = {key.lower().replace("-", "_"): value for key, value in given.items()}
    defaults = vars(Experiment())
    for key, value in config.items():
        if key not in defaults:
            raise DistlbpError(
                f"{location}: there is no {key!r}. Choose from {', '.join(defaults)}."
            )
        if not _fits(key, value, defaults[key]):
            raise DistlbpError(f"{location}: {key} cannot be {value!r}.")
    settings: dict[str, Any] = {}
    for key, value in config.get("settings", {}).items():
        is_method = isinstance(value, dict)
        settings |= {f"{key}.{k}": v for k, v in value.items()} if is_method else {key: value}
    masks = config.get("masks", {})
    masks |= {
        k: str(_beside(location, v)) for k, v in masks.items() if _beside(location, v).exists()
    }
    config |= {key: _beside(location, config[key]) for key in _FILES if key in config}
    if "embeddings" in config:
        config["embeddings"] = {k: _beside(location, v) for k, v in config["embeddings"].items()}
    return config | {"settings": settings, "masks": masks}


def _fits(key: str, value: Any, default: Any) -> bool:
    if key in ("masks", "embeddings"):
        return isinstance(value, dict) and all(isinstance(mask, str) for mask in value.values())
    if isinstance(default, tuple):
        return isinstance(value, list | str) and all(isinstance(item, str) for item in value)
    if isinstance(default, float):
        return type(value) in (int, float)
    return type(value) is (str if default is None else type(default))


def _beside(config: Location, path: str) -> Location:
    is_absolute = "://" in path or os.path.isabs(os.path.expanduser(path))
    return Location.of(path) if is_absolute else config.parent / path


def _as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
