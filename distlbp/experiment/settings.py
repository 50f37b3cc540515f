"""The options of `run`, declared once for Python, the command line and TOML files.

The command line imports this module for ``--help``, so it imports no numerical library.
"""

import inspect
import os
import shlex
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike

Function = TypeVar("Function", bound=Callable[..., Any])

ProtocolName = Literal[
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
]
PoolingName = Literal["scores", "features"]


class Heading(Enum):
    """The sections of a command's ``--help``, in their order."""

    COMMON = "Options"
    CONTENDERS = "More contenders"
    PROTOCOL = "What is trained and tested"
    FIGURES = "More figures"
    FACES = "Reading the faces"
    OUTPUTS = "Outputs"
    CLUSTER = "Workers"


@dataclass(frozen=True)
class Option:
    """How the command line spells and explains an argument.

    Attributes
    ----------
    usage : the flag and what follows it, such as ``--folds K``
    help : one sentence, for ``--help`` and for docstrings
    kind : what the text is parsed as. A list is repeatable, and a `dict` is a repeatable
        NAME=VALUE.
    heading : the section of ``--help`` that lists it
    """

    usage: str
    help: str
    kind: Any = str
    heading: Heading = Heading.COMMON

    @property
    def flag(self) -> str:
        return self.usage.split()[0]


def as_text(value: Any) -> str:
    """A parameter's value as the command line takes it."""
    return ",".join(map(str, _as_list(value)))


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        return [value]
    return list(value)


def _one_or_several(value: Any) -> Any:
    return None if value is None else _as_list(value)


def _sweep_values(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [each.strip() for each in value.split(";")]
    return _as_list(value)


def _degradation_levels(given: Any) -> dict[str, list[float]] | None:
    """The levels of each kind of damage, from a dictionary or from texts such as ``blur=1;2``."""
    from distlbp.degradation import checked_damage

    if given is None:
        return None
    if isinstance(given, Mapping):
        entries = list(given.items())
    else:
        entries = [str(text).partition("=")[::2] for text in _as_list(given)]
    by_kind: dict[str, list[float]] = {}
    for name, values in entries:
        kind = _lower_case(name)
        try:
            levels = [float(level) for level in _sweep_values(values)]
        except (TypeError, ValueError):
            levels = []
        if not levels:
            raise DistlbpError(
                f"`degrade` takes a kind and its levels, as in 'blur=1;2;3'; got {name!r} with "
                f"the levels {values!r}."
            )
        by_kind.setdefault(kind, []).extend(checked_damage({kind: each})[kind] for each in levels)
    return by_kind


def _joined_by_plus(value: Any) -> Any:
    return "+".join(map(str, value)) if isinstance(value, list | tuple) else value


def _to_location(value: Any) -> Location:
    """A dataset that was opened from a store stands for that store."""
    path = path_of(getattr(value, "encoding", {}).get("source", value))
    if path is None:
        raise ValueError("must be a path")
    return path


def _array_or_location(value: Any) -> Any:
    if hasattr(value, "ndim"):
        return value
    path = path_of(value)
    if path is None:
        raise DistlbpError(f"`embeddings` takes paths or arrays; got {type(value).__name__}.")
    return path


def _path_to_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _operating_point(value: Any) -> str | None:
    from distlbp.evaluation import point_key

    return None if value is None else point_key(str(value))


Several = BeforeValidator(_one_or_several)
Text = Annotated[str, BeforeValidator(_path_to_text)]
Path = Annotated[Location, PlainValidator(_to_location)]
ArrayOrPath = Annotated[Any, PlainValidator(_array_or_location)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
SweepValues = Annotated[list[Any], BeforeValidator(_sweep_values), Field(min_length=1)]
FusedLabels = Annotated[str, BeforeValidator(_joined_by_plus)]


class RunOptions(BaseModel):
    """Every option of `run`: its type, its default, its flag and its help.

    A field added here becomes a keyword of `distlbp.run`, a flag of ``distlbp run``, a key of a
    TOML file and a part of the command that the results record.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    # The contenders.
    plugins: Annotated[
        tuple[Text, ...],
        Several,
        Option(
            "--plugin FILE_OR_MODULE",
            "A Python file or module that registers your own descriptors or methods.",
            list[str],
            heading=Heading.CONTENDERS,
        ),
    ] = ()
    methods: Annotated[
        tuple[str, ...] | None,
        Several,
        Option(
            "--method [LABEL=]METHOD",
            "A method to train and test: highdim-lbp, mblbp-boost, lbp-boost, cbp-lpp, lbp-chi2, "
            "gabor or onnx. By default mblbp-boost and lbp-chi2. LABEL names it in the results.",
            list[str],
        ),
    ] = None
    models: Annotated[
        dict[str, Path] | None,
        Option(
            "--model LABEL=MODEL",
            "Test a model that was trained elsewhere.",
            dict,
            heading=Heading.CONTENDERS,
        ),
    ] = None
    embeddings: Annotated[
        dict[str, ArrayOrPath] | None,
        Option(
            "--embeddings LABEL=FILE",
            "Test another program's embeddings, with one row for each image.",
            dict,
            heading=Heading.CONTENDERS,
        ),
    ] = None
    fuse: Annotated[
        dict[str, FusedLabels] | None,
        Option(
            "--fuse LABEL=A+B",
            "Also test a weighted sum of the scores of those labelled A and B.",
            dict,
            heading=Heading.CONTENDERS,
        ),
    ] = None
    settings: Annotated[
        dict[str, Any] | None,
        Option(
            "--set LABEL.KEY=VALUE",
            "Set a method's parameter, as in lbp-chi2.radius=1. Without LABEL, "
            "it is set for every method.",
            dict,
        ),
    ] = None
    sweeps: Annotated[
        dict[str, SweepValues] | None,
        Option(
            "--sweep 'LABEL.KEY=A;B;C'",
            "Test each of these values of a parameter. Several sweeps give every combination.",
            dict,
            heading=Heading.CONTENDERS,
        ),
    ] = None
    baseline: Annotated[
        str | None,
        Option(
            "--baseline LABEL", "Say whether each other method is better or worse than this one."
        ),
    ] = None

    # The figures.
    masks: Annotated[
        dict[str, Text] | None,
        Option(
            "--mask NAME=RULE_OR_FILE",
            "Also give the rates for some of the pairs, chosen by a BEE mask file or by a rule "
            "such as 'query.camera != target.camera'.",
            dict,
        ),
    ] = None
    by: Annotated[
        tuple[str, ...],
        Several,
        Option(
            "--by COLUMN",
            "Give the error rates of each group in this column. A,B also gives those of each "
            "combination.",
            list[str],
            heading=Heading.FIGURES,
        ),
    ] = ()
    far: Annotated[
        str | None,
        BeforeValidator(_operating_point),
        Option(
            "--far RATE",
            "The false accept rate at which to list errors and compare groups; by default 0.001.",
            heading=Heading.FIGURES,
        ),
    ] = None
    threshold: Annotated[
        Annotated[float, Field(allow_inf_nan=False)] | None,
        Option(
            "--threshold SCORE",
            "Also count the errors at this score.",
            float,
            heading=Heading.FIGURES,
        ),
    ] = None
    calibrate: Annotated[
        bool,
        Option(
            "--calibrate",
            "If no faces have the split dev, hold out a fifth of the training subjects to set "
            "thresholds on.",
            bool,
            heading=Heading.FIGURES,
        ),
    ] = False
    quality: Annotated[
        tuple[str, ...],
        Several,
        Option(
            "--quality COLUMN",
            "Show how errors fall as the faces of lowest quality in this column are discarded. "
            "Write -COLUMN if low values are good.",
            list[str],
            heading=Heading.FIGURES,
        ),
    ] = ()
    gallery_sizes: Annotated[
        bool,
        Option(
            "--gallery-sizes",
            "Show how missed identifications (FNIR) grow with the size of the gallery.",
            bool,
            heading=Heading.FIGURES,
        ),
    ] = False

    degrade: Annotated[
        dict[str, list[float]] | None,
        BeforeValidator(_degradation_levels),
        Option(
            "--degrade 'KIND=A;B;C'",
            "Test again with the probes degraded to each level, as in 'blur=1;2;4'. KIND is "
            "blur, noise, dark, small, jpeg or cover.",
            list[str],
            heading=Heading.FIGURES,
        ),
    ] = None

    # The protocol.
    exclude: Annotated[
        tuple[Text, ...],
        Several,
        Option(
            "--exclude WHAT",
            "Leave out an image, the images listed in a .txt file, or those that the audit "
            "finds, such as poor or duplicates.",
            list[str],
            heading=Heading.PROTOCOL,
        ),
    ] = ()
    seed: Annotated[
        tuple[Seed, ...],
        Several,
        Field(min_length=1),
        Option(
            "--seed N",
            "The seed of every random choice; by default 0. With several, rates are averaged.",
            list[int],
        ),
    ] = (0,)
    protocol: Annotated[
        ProtocolName | None,
        BeforeValidator(_lower_case),
        Option(
            "--protocol NAME",
            f"Which faces train and which are compared: {', '.join(get_args(ProtocolName))}. "
            "By default split.",
            heading=Heading.PROTOCOL,
        ),
    ] = None
    pairs: Annotated[
        Path | None,
        Option(
            "--pairs FILE_OR_FOLDER",
            "Score only the pairs in this list, such as LFW's pairs.txt.",
            heading=Heading.PROTOCOL,
        ),
    ] = None
    pooling: Annotated[
        PoolingName | None,
        Option(
            "--pooling KIND",
            "Whether a template averages its images' scores or their features. By default "
            "scores, but features for IJB.",
            PoolingName,
            heading=Heading.PROTOCOL,
        ),
    ] = None
    folds: Annotated[
        int,
        Field(ge=2),
        Option(
            "--folds K",
            "The number of folds of the protocol kfold; by default 10.",
            int,
            heading=Heading.PROTOCOL,
        ),
    ] = 10

    # The faces.
    pattern: Annotated[
        str | None,
        Option(
            "--pattern PATTERN",
            "How to read the paths in a folder, as in '{subject}/{session}/*'.",
            heading=Heading.FACES,
        ),
    ] = None
    detect: Annotated[
        bool,
        Option("--detect", "Find the face in each photo. Use it if photos are not cropped.", bool),
    ] = False
    detector: Annotated[
        Path | None,
        Option(
            "--detector FILE",
            "Detect faces with this file of YuNet's weights, and download none.",
            heading=Heading.FACES,
        ),
    ] = None
    frontalize: Annotated[
        bool,
        Option("--frontalize", "Warp each face to a frontal view, using a neural face mesh.", bool),
    ] = False
    mesh: Annotated[
        Path | None,
        Option(
            "--mesh FILE",
            "Frontalise with this file of the face mesh's weights, and download none.",
            heading=Heading.FACES,
        ),
    ] = None
    where: Annotated[
        str | None,
        Option(
            "--where RULE",
            "Use only the faces that satisfy a rule, such as \"split == 'test'\".",
            heading=Heading.PROTOCOL,
        ),
    ] = None
    min_images: Annotated[
        int,
        Option(
            "--min-images N",
            "Leave out subjects with fewer than N images.",
            int,
            heading=Heading.PROTOCOL,
        ),
    ] = 1
    template_size: Annotated[
        int,
        Field(ge=1),
        Option(
            "--template-size N",
            "Group each test subject's images into templates of N, and compare those.",
            int,
            heading=Heading.PROTOCOL,
        ),
    ] = 1
    noise: Annotated[
        float,
        Option(
            "--noise SIGMA",
            "Add Gaussian noise to every face, with this deviation in grey levels.",
            float,
            heading=Heading.FACES,
        ),
    ] = 0.0
    skip_unreadable: Annotated[
        bool,
        Option(
            "--skip-unreadable",
            "List the images that cannot be used, and go on without them.",
            bool,
            heading=Heading.FACES,
        ),
    ] = False
    allow_overlap: Annotated[
        bool,
        Option(
            "--allow-overlap",
            "Accept test subjects who were also trained on.",
            bool,
            heading=Heading.PROTOCOL,
        ),
    ] = False
    assume_aligned: Annotated[
        bool,
        Option(
            "--assume-aligned",
            "Accept faces that were not aligned in the same way as the model's training faces.",
            bool,
            heading=Heading.FACES,
        ),
    ] = False

    # The outputs.
    store_scores: Annotated[
        bool,
        Option(
            "--store-scores/--no-store-scores",
            "Whether to keep the scores on disk, at 4 bytes each. By default they are kept.",
            bool,
            heading=Heading.OUTPUTS,
        ),
    ] = True
    intervals: Annotated[
        bool,
        Option(
            "--intervals/--no-intervals",
            "Whether to give confidence intervals and compare the methods. By default it does.",
            bool,
            heading=Heading.OUTPUTS,
        ),
    ] = True
    show_faces: Annotated[
        bool,
        Option(
            "--show-faces",
            "Put pictures of the worst errors into the report.",
            bool,
            heading=Heading.OUTPUTS,
        ),
    ] = False

    @classmethod
    def of(cls, values: Mapping[str, Any], prefix: str = "") -> "RunOptions":
        """Validate the values, or raise a `DistlbpError` whose message begins with `prefix`."""
        from distlbp.parts import validated

        return validated(cls, values, prefix)

    def model_post_init(self, _: Any) -> None:
        name = self.protocol_name
        if (name == "pairs") != (self.pairs is not None):
            raise DistlbpError("The protocol 'pairs' needs `pairs`, and no other takes them.")
        if name not in ("split", "holdout", "kfold") and (self.where or self.min_images > 1):
            raise DistlbpError(
                f"The protocol {name} lists its own images, so `where` and "
                "`min_images` do not apply. Select cells with `masks`."
            )
        if self.baseline is not None and not self.intervals:
            raise DistlbpError("`baseline` is judged by confidence intervals, so leave those on.")
        if self.template_size > 1 and name != "split":
            raise DistlbpError("`template_size` goes with the protocol split.")

    @property
    def protocol_name(self) -> str:
        return self.protocol or ("split" if self.pairs is None else "pairs")

    @property
    def degradations(self) -> list[str]:
        """Each kind and level of `degrade`, named as in the results, such as ``blur=2``."""
        by_kind = self.degrade or {}
        names = [f"{kind}={level:.12g}" for kind in by_kind for level in by_kind[kind]]
        return list(dict.fromkeys(names))

    def command(self, source: PathLike | None, out: PathLike) -> str:
        """The command line that repeats this run from any working directory."""
        source_word = "SOURCE" if source is None else str(Location.of(source))
        words = ["distlbp", "run", source_word, "--out", str(Location.of(out))]
        for name, value in self:
            if value != type(self).model_fields[name].default:
                words += _command_words(name, value)
        return shlex.join(words)


#: How the command line takes each option of `run`.
RUN_OPTIONS: dict[str, Option] = {
    name: option
    for name, field in RunOptions.model_fields.items()
    for option in field.metadata
    if isinstance(option, Option)
}


def with_run_options(function: Function) -> Function:
    """Spell out a function's ``**options`` in its signature and its docstring, for `help`."""
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.name != "options"]
    lines = []
    for name, option in RUN_OPTIONS.items():
        default = RunOptions.model_fields[name].default
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
        form = "a dictionary, " if option.kind is dict else ""
        lines.append(f"{name} : {form}as ``{option.usage}``. {option.help}")
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    function.__doc__ = (inspect.getdoc(function) or "").replace("{options}", "\n".join(lines))
    return function


def _command_words(name: str, value: Any) -> list[str]:
    flag = RUN_OPTIONS[name].flag
    if isinstance(value, bool):
        on, _, off = flag.partition("/")
        return [on if value else off]
    if name == "sweeps":
        texts = [f"{key}={';'.join(map(as_text, values))}" for key, values in value.items()]
    elif name == "embeddings":  # An array has no name on the command line, as a source has none.
        texts = [f"{label}={path_of(rows) or 'ARRAY'}" for label, rows in value.items()]
    elif name == "degrade":
        texts = [f"{kind}={';'.join(f'{each:.12g}' for each in value[kind])}" for kind in value]
    elif isinstance(value, Mapping):
        texts = [f"{key}={as_text(each)}" for key, each in value.items()]
    else:
        texts = [_absolute_if_file(name, str(each)) for each in _as_list(value)]
    return [word for text in texts for word in (flag, text)]


def _absolute_if_file(name: str, text: str) -> str:
    """A plug-in may be a module's name, and an image to exclude goes by its path in the source."""
    may_be_file = name == "plugins" or (name == "exclude" and text.lower().endswith(".txt"))
    return os.path.abspath(text) if may_be_file and os.path.isfile(text) else text


def read_config(path: PathLike) -> dict[str, Any]:
    """The options of `run` that a TOML file gives. Paths in it are relative to it."""
    from distlbp.formats.files import text_lines

    location = Location.of(path)
    try:
        given = tomllib.loads("".join(text_lines(location)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DistlbpError(f"{location} is not valid TOML: {error}") from None
    config = {key.lower().replace("-", "_"): value for key, value in given.items()}

    def resolve(value: Any, only_if_exists: bool = False) -> Any:
        if not isinstance(value, str):
            return value
        is_absolute = "://" in value or os.path.isabs(os.path.expanduser(value))
        place = Location.of(value) if is_absolute else location.parent / value
        return value if only_if_exists and not place.exists() else str(place)

    def resolve_weights(value: Any) -> Any:
        """A network's file, or those of a sweep. A plug-in's `weights` may be anything else."""
        if isinstance(value, list):
            return [resolve_weights(each) for each in value]
        return resolve(value, only_if_exists=True)

    for key, value in config.items():
        if key in ("pairs", "detector", "mesh"):
            config[key] = resolve(value)
        elif key == "plugins":
            config[key] = [resolve(each, only_if_exists=True) for each in _as_list(value)]
        elif key == "exclude":
            config[key] = [
                resolve(each, only_if_exists=True) if str(each).endswith(".txt") else each
                for each in _as_list(value)
            ]
        elif key in ("masks", "models", "embeddings") and isinstance(value, dict):
            may_be_rule = key == "masks"
            config[key] = {name: resolve(each, may_be_rule) for name, each in value.items()}
        elif key in ("settings", "sweeps") and isinstance(value, dict):
            config[key] = {
                name: resolve_weights(each) if name.rpartition(".")[2] == "weights" else each
                for name, each in _flatten(value).items()
            }
    # The command line may yet add the pairs that a protocol needs.
    RunOptions.of(config | {"protocol": None}, f"{location}: ")
    return config


def _flatten(table: dict[str, Any]) -> dict[str, Any]:
    """TOML reads ``lbp-chi2.grid = 8`` as a table within the table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": each for inner, each in value.items()}
        else:
            flat[key] = value
    return flat


def path_of(source: object) -> Location | None:
    """None for a source that is an array or a table."""
    return Location.of(source) if isinstance(source, str | os.PathLike | Location) else None


def require_path(value: object, argument: str) -> Location:
    """The location that an argument names, or an error that says what it was instead."""
    path = path_of(value)
    if path is None:
        raise DistlbpError(f"`{argument}` must be a path or a URL; got {type(value).__name__}.")
    return path
