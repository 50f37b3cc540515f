"""Every option once, under the name of the library's argument, and how a command takes them."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Annotated, Any, Literal, get_origin

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

import distlbp
from distlbp.cli.session import Cluster
from distlbp.errors import DistlbpError, split_assignment
from distlbp.experiment.settings import RUN_OPTIONS, Heading, Option

Command = Callable[..., None]

#: Those of `run`, then those that other commands add or describe differently.
OPTIONS = {name: replace(each, heading=Heading.COMMON) for name, each in RUN_OPTIONS.items()} | {
    "settings": Option("--set KEY=VALUE", "Set a parameter of the method, as in radius=1.", dict),
    "intervals": Option(
        "--intervals/--no-intervals", "Whether to give confidence intervals; by default not.", bool
    ),
    "colour": Option("--colour", "Also keep the faces in colour, for neural models.", bool),
    "size": Option("--size PIXELS", "The side of each crop; by default 112.", int),
    "among": Option("--among RULE", "Search only the entries whose metadata satisfies this rule."),
    "threshold": Option("--threshold SCORE", "The lowest score that counts as a match.", float),
    "details": Option(
        "--details", "With --json, add the threshold, the model and the gallery's version.", bool
    ),
    "paths": Option(
        "--path PATH", "An image to erase: its file, or its path in the gallery.", list[str]
    ),
    "missing_ok": Option("--missing-ok", "Ignore names and paths that are not enrolled.", bool),
    "timeout": Option(
        "--timeout SECONDS", "The longest wait for another writer; by default 60.", float
    ),
    "method": Option("--method NAME", "The method to train, as for run; by default mblbp-boost."),
    "seed": Option("--seed N", "The seed of every random choice; by default 0.", int),
    "config": Option(
        "--config FILE", "Read options from this TOML file. The command line overrides it."
    ),
    "out": Option("--out DIR", "The folder to write into."),
    "dev": Option(
        "--dev SCORES", "Scores of other people, on which to set thresholds and calibrate."
    ),
    "dev_impostors": Option("--dev-impostors FILE", "As --impostors, for --dev."),
    "dev_key": Option("--dev-key FILE", "As --key, for --dev."),
    "llr": Option("--llr", "The scores are log likelihood ratios: give their Cllr.", bool),
    "pdf": Option("--pdf", "Write each plot as PDF too.", bool),
    "kind": Option("--kind NAME", "The normalisation: z, t, s or adaptive-s (the default)."),
    "query_list": Option("--query-list FILE", "A BEE matrix's query signature set."),
    "target_list": Option("--target-list FILE", "A BEE matrix's target signature set."),
    "impostors": Option(
        "--impostors FILE", "A file of impostor scores. SCORES then holds the genuine ones."
    ),
    "score_column": Option(
        "--score-column NAME",
        "The name or number of the column of scores. With --impostors, all takes every column.",
    ),
    "label_column": Option(
        "--label-column NAME", "The name or number of the column that marks genuine pairs."
    ),
    "key": Option("--key FILE", "A list of trials that says which scored pairs are genuine."),
    "distances": Option(
        "--distances", "The values are distances, so lower means more alike.", bool
    ),
    "format": Option(
        "--format FORMAT",
        "bee (default), or bob's csv, 4col or 5col.",
        Literal["bee", "csv", "4col", "5col"],
    ),
    "name": Option(
        "--name NAME", "The model's name. Only imports with the same name can be compared."
    ),
    "metric": Option(
        "--metric NAME", "cosine (the default), euclidean, inner-product or a plug-in's comparator."
    ),
    "largest_norm": Option("--largest-norm X", "Refuse embeddings whose norm is above X.", float),
    "model": Option(
        "--model MODEL", "The model that encodes faces. Only the first enrolment needs it."
    ),
    "subject": Option("--subject ID", "Who is in the images, if SOURCE does not say."),
    "top": Option("--top K", "How many subjects to list for each probe; by default 5.", int),
    "fpir": Option(
        "--fpir RATE", "The share of strangers who may wrongly get a name; by default 0.01.", float
    ),
    "strangers": Option(
        "--strangers SOURCE", "Set the threshold on these photos of people who are not enrolled."
    ),
    "all_faces": Option("--all-faces", "Search for every face in a photo.", bool),
    "dry_run": Option("--dry-run", "Only list what would be deleted.", bool),
    "as_json": Option("--json", "Print JSON instead of a table.", bool),
    "as_csv": Option("--csv", "Print CSV instead of a table.", bool),
}
#: The arguments of `connect`.
CLUSTER_OPTIONS = {
    "workers": Option(
        "--workers N", "How many local workers to start; by default one for each core.", int
    ),
    "memory": Option("--memory SIZE", "The memory limit of each local worker, such as 2GB."),
    "scheduler": Option(
        "--scheduler ADDRESS", "Join the Dask scheduler with this address or scheduler file."
    ),
    "cluster_file": Option(
        "--cluster FILE", "Start workers in a job queue, as this cluster file describes."
    ),
    "wait": Option("--wait SECONDS", "The longest wait for workers.", float),
    "tls_ca_file": Option("--tls-ca-file FILE", "For --scheduler: the certificate authority."),
    "tls_cert": Option("--tls-cert FILE", "For --scheduler: the client's certificate."),
    "tls_key": Option("--tls-key FILE", "For --scheduler: the client's key."),
}
OPTIONS |= CLUSTER_OPTIONS


def with_flags(message: str) -> str:
    """Replace the arguments that a message names, such as `allow_overlap`, by their flags."""

    def to_flag(quoted: re.Match[str]) -> str:
        return OPTIONS[quoted[1]].flag if quoted[1] in OPTIONS else quoted[0]

    message = message.replace("without `store_scores`", "with --no-store-scores")
    return re.sub(r"`(\w+)`", to_flag, message)


def shared_options(names: str) -> dict[str, Option]:
    """The entries of `OPTIONS` with these names, which are separated by spaces."""
    return {name: OPTIONS[name] for name in names.split()}


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def required(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, show_default=False)


def command(
    app: typer.Typer, options: str | Mapping[str, Option] = "", name: str | None = None
) -> Callable[[Command], None]:
    """A decorator that adds a function to `app` as a command.

    `options` are names in `OPTIONS`, separated by spaces, or the options themselves. The function
    gets only those that were given, so the library's defaults hold. If it has a parameter
    `cluster`, the command also takes `CLUSTER_OPTIONS` and ``--plugin``.
    """
    if isinstance(options, str):
        options = shared_options(options)

    def add(function: Command) -> None:
        signature = inspect.signature(function)
        takes_cluster = "cluster" in signature.parameters
        declared = dict(options)
        if takes_cluster:
            declared.setdefault("plugins", OPTIONS["plugins"])
            for key, option in CLUSTER_OPTIONS.items():
                declared[key] = replace(option, heading=Heading.CLUSTER)

        @wraps(function)
        def call(**arguments: Any) -> None:
            given = {key: value for key, value in arguments.items() if value not in (None, [])}
            for key, option in declared.items():
                if key in given and option.kind is dict:
                    given[key] = _named_values(option.flag, given[key])
            if takes_cluster:
                chosen = {key: given.pop(key) for key in CLUSTER_OPTIONS if key in given}
                given["cluster"] = Cluster(chosen)
            if "plugins" not in signature.parameters:
                for plugin in given.pop("plugins", ()):
                    distlbp.load_plugin(plugin)
            function(**given)

        # Typer reads a command's arguments and options from its signature.
        parameters = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.name not in ("cluster", *declared)
            and parameter.kind != parameter.VAR_KEYWORD
        ]
        parameters += [_typer_parameter(key, option) for key, option in declared.items()]
        vars(call)["__signature__"] = signature.replace(parameters=parameters)
        call.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(name, cls=_CommandWithHeadings)(call)

    return add


class _CommandWithHeadings(TyperCommand):
    """Lists its options under their headings, and its arguments by their plain names.

    Typer has headings only in help with Rich's frames, and writes ``{SOURCE}`` and ``<str>``.
    """

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if isinstance(each, TyperArgument)]
        return ["[OPTIONS]", *(str(each.metavar) for each in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": []}
        sections |= {heading.value: [] for heading in Heading}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, TyperArgument):
                sections["Arguments"].append((str(parameter.metavar), parameter.help or ""))
            elif isinstance(parameter, TyperOption):
                title = parameter.rich_help_panel or Heading.COMMON.value
                record = parameter.get_help_record(ctx)
                if record is not None:
                    sections[title].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def _typer_parameter(name: str, option: Option) -> inspect.Parameter:
    kind = list[str] if option.kind is dict else option.kind
    text = f"{option.help} Repeatable." if get_origin(kind) is list else option.help
    metavar = option.usage.partition(" ")[2] or None
    heading = option.heading.value
    info = typer.Option(option.flag, metavar=metavar, help=text, rich_help_panel=heading)
    hint = Annotated[kind | None, info]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)


def _named_values(flag: str, given: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for text in given:
        name, value = split_assignment(text) or ("", "")
        # `a == b` and `a != b` are rules without a name.
        is_rule = value.startswith("=") or (flag == "--mask" and name.endswith(("!", "<", ">")))
        if not name or is_rule:
            raise DistlbpError(f"{flag} takes NAME=VALUE; got {text!r}.")
        if values.setdefault(name, value) != value:
            raise DistlbpError(f"{flag} gives {name} twice.")
    return values
