"""Every option once, under the name of the library's argument, and how a command takes them."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal, NamedTuple

import typer

import distlbp
from distlbp.cli.session import Cluster
from distlbp.errors import DistlbpError

Command = Callable[..., None]


class Option(NamedTuple):
    """`usage` is the flag and what follows it. A `dict` is a repeatable NAME=VALUE."""

    usage: str
    help: str
    kind: Any = str

    @property
    def flag(self) -> str:
        return self.usage.split()[0]

    def parameter(self, name: str) -> inspect.Parameter:
        kind = list[str] if self.kind is dict else self.kind
        text = self.help + " Repeatable." * (kind in (list[str], list[int]))
        info = typer.Option(self.flag, metavar=self.usage.partition(" ")[2] or None, help=text)
        hint = Annotated[kind | None, info]  # type: ignore[valid-type]
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint
        )


_METHODS = "mblbp-boost, lbp-chi2 (the two by default), highdim-lbp, cbp-lpp, lbp-boost or gabor."
_PROTOCOLS = (
    "split (default), holdout, kfold, pairs, frgc-1, frgc-2, frgc-4, feret, cas-peal, ijb-b or "
    "ijb-c."
)
OPTIONS = {
    "methods": Option("--method [LABEL=]METHOD", _METHODS, list[str]),
    "method": Option("--method NAME", "By default mblbp-boost."),
    "models": Option("--model LABEL=MODEL", "Test a model that was trained elsewhere.", dict),
    "embeddings": Option("--embeddings LABEL=FILE", "Also evaluate another model's rows.", dict),
    "fuse": Option("--fuse LABEL=A+B", "Also test a weighted sum of these contenders.", dict),
    "settings": Option("--set LABEL.KEY=VALUE", "Set a parameter.", dict),
    "sweeps": Option("--sweep 'LABEL.KEY=A;B;C'", "Run each of these values.", dict),
    "seed": Option("--seed N", "Fixes every random choice; by default 0.", int),
    "seeds": Option("--seed N", "By default 0. Several give means and deviations.", list[int]),
    "plugins": Option("--plugin FILE_OR_MODULE", "Python that registers parts.", list[str]),
    "config": Option("--config FILE", "A TOML experiment; options override it."),
    "out": Option("--out DIR", "The folder to write into."),
    "protocol": Option("--protocol NAME", _PROTOCOLS),
    "pairs": Option("--pairs FILE_OR_FOLDER", "Score these pairs of images or templates alone."),
    "pooling": Option(
        "--pooling KIND",
        "What a template averages: scores (default) or features (default for IJB).",
        Literal["scores", "features"],
    ),
    "folds": Option("--folds K", "For kfold; by default 10.", int),
    "min_images": Option("--min-images N", "Leave out subjects with fewer images.", int),
    "template_size": Option("--template-size N", "Test on templates of N images each.", int),
    "masks": Option("--mask NAME=RULE_OR_FILE", "Also count the cells of this mask.", dict),
    "by": Option("--by COLUMN", "Count errors for each group; A,B adds both together.", list[str]),
    "far": Option("--far RATE", "The false accept rate to decide at; by default 0.001."),
    "threshold": Option("--threshold SCORE", "Also count the errors at this score.", float),
    "dev": Option("--dev SCORES", "Other people's scores, to set thresholds and calibrate."),
    "dev_impostors": Option("--dev-impostors FILE", "As --impostors, for --dev."),
    "llr": Option("--llr", "The scores are log likelihood ratios: give their Cllr.", bool),
    "calibrate": Option("--calibrate", "Without dev faces, hold out training subjects.", bool),
    "quality": Option(
        "--quality COLUMN", "Error against discard; -COLUMN if low is good.", list[str]
    ),
    "gallery_sizes": Option("--gallery-sizes", "Give FNIR against the gallery's size.", bool),
    "exclude": Option(
        "--exclude WHAT", "Leave out an image, a .txt list of them, or an audit finding.", list[str]
    ),
    "pdf": Option("--pdf", "Write each plot as PDF too.", bool),
    "intervals": Option(
        "--intervals/--no-intervals", "Confidence intervals; `run` has them.", bool
    ),
    "store_scores": Option("--store-scores/--no-store-scores", "By default they are kept.", bool),
    "allow_overlap": Option("--allow-overlap", "Accept test subjects seen in training.", bool),
    "show_faces": Option("--show-faces", "Put pictures of faces into the report.", bool),
    "pattern": Option("--pattern PATTERN", "A folder's layout: '{subject}/{session}/*'."),
    "where": Option("--where RULE", "Use only these faces: \"split == 'test'\"."),
    "detect": Option("--detect", "Find the face and its landmarks in each photo.", bool),
    "detector": Option("--detector FILE", "Detect with these YuNet weights, not the hub's."),
    "frontalize": Option("--frontalize", "Turn each face to the front, by a face mesh.", bool),
    "mesh": Option("--mesh FILE", "Frontalise with this copy of the mesh's weights."),
    "kind": Option("--kind NAME", "z, t, s or adaptive-s (the default)."),
    "noise": Option("--noise SIGMA", "Add Gaussian noise, in grey levels.", float),
    "skip_unreadable": Option("--skip-unreadable", "List unusable images, and go on.", bool),
    "assume_aligned": Option("--assume-aligned", "Accept faces aligned unlike the model's.", bool),
    "query_list": Option("--query-list FILE", "A BEE matrix's query signature set."),
    "target_list": Option("--target-list FILE", "A BEE matrix's target signature set."),
    "impostors": Option("--impostors FILE", "Impostor scores; SCORES then holds genuine ones."),
    "score_column": Option("--score-column NAME", "A table's column of scores, or its number."),
    "distances": Option("--distances", "In this table, lower means more alike.", bool),
    "format": Option(
        "--format FORMAT",
        "bee (default), or bob's csv, 4col or 5col.",
        Literal["bee", "csv", "4col", "5col"],
    ),
    "name": Option("--name NAME", "The model. Imports of one name can be compared."),
    "metric": Option("--metric NAME", "cosine (the default), euclidean or inner-product."),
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
    "scheduler": Option("--scheduler ADDRESS", "Join a running Dask scheduler."),
    "cluster_file": Option("--cluster FILE", "Queue workers as this file says."),
    "wait": Option("--wait SECONDS", "The longest wait for workers.", float),
    "tls_ca_file": Option("--tls-ca-file FILE", "For --scheduler: the certificate authority."),
    "tls_cert": Option("--tls-cert FILE", "For --scheduler: the client's certificate."),
    "tls_key": Option("--tls-key FILE", "For --scheduler: the client's key."),
}
OPTIONS |= CLUSTER_OPTIONS


def with_flags(message: str) -> str:
    """The library's messages name its arguments, as in `allow_overlap`."""
    message = message.replace("without `store_scores`", "with --no-store-scores")
    return re.sub(r"`(\w+)`", lambda m: OPTIONS[m[1]].flag if m[1] in OPTIONS else m[0], message)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def required(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, show_default=False)


def command(
    app: typer.Typer, options: str = "", name: str | None = None
) -> Callable[[Command], None]:
    """Add a command with these `OPTIONS`. It gets only those that were given.

    The library's defaults so hold. A parameter `cluster` brings `CLUSTER_OPTIONS` and ``--plugin``.
    """

    def add(function: Command) -> None:
        signature = inspect.signature(function)
        computes = "cluster" in signature.parameters
        names = [*options.split(), *(["plugins", *CLUSTER_OPTIONS] if computes else [])]

        @wraps(function)
        def call(**arguments: Any) -> None:
            given = {key: value for key, value in arguments.items() if value not in (None, [])}
            for key in given.keys() & names:
                if OPTIONS[key].kind is dict:
                    given[key] = _named_values(OPTIONS[key].flag, given[key])
            if computes:
                given["cluster"] = Cluster(
                    {k: given.pop(k) for k in given.keys() & CLUSTER_OPTIONS}
                )
            if "plugins" not in signature.parameters:
                for plugin in given.pop("plugins", ()):
                    distlbp.load_plugin(plugin)
            function(**given)

        own = signature.parameters.values()
        parameters = [
            p for p in own if p.name not in ("cluster", *names) and p.kind != p.VAR_KEYWORD
        ]
        parameters += [OPTIONS[key].parameter(key) for key in names]
        vars(call)["__signature__"] = signature.replace(parameters=parameters)
        call.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(name)(call)

    return add


def _named_values(flag: str, given: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for text in given:
        name, equals, value = (part.strip() for part in text.partition("="))
        # `a == b` and `a != b` are rules without a name.
        if not (name and equals) or value.startswith("=") or name.endswith(("!", "<", ">")):
            raise DistlbpError(f"{flag} takes NAME=VALUE; got {text!r}.")
        if values.setdefault(name, value) != value:
            raise DistlbpError(f"{flag} gives {name} twice.")
    return values
