"""Every option once, under the name of the library's argument, and how a command takes them."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Annotated, Any, Literal, get_origin

import typer
from typer.core import TyperCommand, TyperOption

import distlbp
from distlbp.cli.session import Cluster
from distlbp.errors import DistlbpError, split_assignment
from distlbp.experiment.settings import RUN_OPTIONS, Heading, Option

Command = Callable[..., None]

#: Those of `run`, and those that only other commands have. They take one seed, not several.
OPTIONS = {name: replace(each, heading=Heading.COMMON) for name, each in RUN_OPTIONS.items()} | {
    "colour": Option("--colour", "Also keep the faces in colour, for neural models.", bool),
    "size": Option("--size PIXELS", "The side of each crop; by default 112.", int),
    "among": Option("--among RULE", "Search only the entries whose metadata fits this rule."),
    "threshold": Option("--threshold SCORE", "The least score that counts as a match.", float),
    "details": Option("--details", "With --json: add the threshold, model and version.", bool),
    "paths": Option("--path PATH", "An image to erase, by its path or its location.", list[str]),
    "missing_ok": Option("--missing-ok", "Pass over names and paths that are not enrolled.", bool),
    "timeout": Option(
        "--timeout SECONDS", "The longest wait for another writer; by default 60.", float
    ),
    "method": Option("--method NAME", "By default mblbp-boost."),
    "seed": Option("--seed N", "Fixes every random choice; by default 0.", int),
    "config": Option("--config FILE", "A TOML experiment; options override it."),
    "out": Option("--out DIR", "The folder to write into."),
    "dev": Option("--dev SCORES", "Other people's scores, to set thresholds and calibrate."),
    "dev_impostors": Option("--dev-impostors FILE", "As --impostors, for --dev."),
    "dev_key": Option("--dev-key FILE", "As --key, for --dev."),
    "llr": Option("--llr", "The scores are log likelihood ratios: give their Cllr.", bool),
    "pdf": Option("--pdf", "Write each plot as PDF too.", bool),
    "kind": Option("--kind NAME", "z, t, s or adaptive-s (the default)."),
    "query_list": Option("--query-list FILE", "A BEE matrix's query signature set."),
    "target_list": Option("--target-list FILE", "A BEE matrix's target signature set."),
    "impostors": Option("--impostors FILE", "Impostor scores; SCORES then holds genuine ones."),
    "score_column": Option(
        "--score-column NAME", "A table's column of scores, its number, or all."
    ),
    "label_column": Option(
        "--label-column NAME", "The column that marks genuine pairs, or its number."
    ),
    "key": Option("--key FILE", "A list of trials that says which scored pairs are genuine."),
    "distances": Option("--distances", "In this table, lower means more alike.", bool),
    "format": Option(
        "--format FORMAT",
        "bee (default), or bob's csv, 4col or 5col.",
        Literal["bee", "csv", "4col", "5col"],
    ),
    "name": Option("--name NAME", "The model. Imports of one name can be compared."),
    "metric": Option(
        "--metric NAME", "cosine (the default), euclidean, inner-product or a plug-in's comparator."
    ),
    "largest_norm": Option("--largest-norm X", "Refuse rows that are longer than this.", float),
    "model": Option("--model MODEL", "A new gallery's model."),
    "subject": Option("--subject ID", "Who is in the images, if SOURCE does not say."),
    "top": Option("--top K", "Subjects to list; by default 5.", int),
    "fpir": Option("--fpir RATE", "The share of strangers to get a name; by default 0.01.", float),
    "strangers": Option("--strangers SOURCE", "Calibrate on these people, not enrolled."),
    "all_faces": Option("--all-faces", "Search for every face in a photo.", bool),
    "dry_run": Option("--dry-run", "Only list what would be deleted.", bool),
    "as_json": Option("--json", "Print JSON instead of a table.", bool),
    "as_csv": Option("--csv", "Print CSV instead of a table.", bool),
}
#: The arguments of `connect`.
CLUSTER_OPTIONS = {
    "workers": Option("--workers N", "Local worker processes; by default one per core.", int),
    "memory": Option("--memory SIZE", "The limit of each local worker, such as 2GB."),
    "scheduler": Option(
        "--scheduler ADDRESS", "Join a running Dask scheduler: its address, or its scheduler file."
    ),
    "cluster_file": Option("--cluster FILE", "Queue workers as this file says."),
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
        options = {key: OPTIONS[key] for key in options.split()}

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
    """Lists its options under their headings, which Typer does only in help with Rich's frames."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": []}
        sections |= {heading.value: [] for heading in Heading}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            title = "Arguments"
            if isinstance(parameter, TyperOption):
                title = parameter.rich_help_panel or Heading.COMMON.value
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
