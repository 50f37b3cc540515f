"""Write docs/reference/ from the commands' help texts and the public functions' docstrings.

`make reference` runs this, and a test fails if the pages are out of date.
"""

import inspect
import re
from importlib import import_module
from pathlib import Path

import typer

import distlbp.cli
from distlbp.experiment.settings import RUN_OPTIONS, Heading

FOLDER = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by `make reference` from the code. Edit the code, not this page. -->"
MODULES = ["", ".codes", ".methods", ".comparators", ".plots", ".evaluation", ".estimators"]
_SECTION = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
#: The sections of a docstring that are lists of names with their meanings.
_LISTS = ("Parameters", "Attributes")
#: Names that a module exports only for distlbp's other packages.
_INTERNAL_NAMES = {"Checkpoints", "check_mask_forms", "names_a_file", "point_key"}
#: Of these classes, users call or override only the listed methods.
_USERS_METHODS = {
    "Comparator": ("compare", "pairs", "prepare"),
    "FaceBlock": ("crops", "mirrored", "view", "warped"),
    "Failures": (),
    "Method": ("describe", "extract", "learn", "load"),
    "Scoring": ("check", "comparator", "encode", "fit"),
    "Tiles": (),
    "Training": ("compute", "map_blocks", "map_rows", "remember", "sample", "store"),
}


def commands_page():
    commands = dict(_commands(typer.main.get_command(distlbp.cli.app), []))
    on_a_cluster = {option.opts[0] for option in commands["demo"].params} - {"--out"}
    lines = ["# Commands", NOTICE, "`distlbp COMMAND --help` prints the same text."]
    summaries = [
        (f"[`{name}`](#{_anchor(name)})", _summary(each)) for name, each in commands.items()
    ]
    lines.append(_table(("Command", "Does"), summaries))
    for name, command in commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        usage = " ".join(["distlbp", name, *(each.metavar for each in arguments)])
        own = [each for each in command.params if each.opts[0] not in on_a_cluster]
        uses_cluster = len(command.params) - len(own) == len(on_a_cluster)
        lines += [f"## {name}", f"`{usage}`", _text(inspect.cleandoc(command.help))]
        lines += _option_tables(own if uses_cluster else command.params)
        if uses_cluster:
            lines.append("It also takes the [options for workers](#options-for-workers).")
    shared = [_option_row(each) for each in commands["demo"].params if each.opts[0] in on_a_cluster]
    lines += ["## Options for workers", _table(("Option", "Meaning"), shared)]
    return "\n\n".join(lines) + "\n"


def _commands(command, words):
    """Each command with its full name, such as ``gallery search``."""
    if not hasattr(command, "commands"):
        yield " ".join(words), command
        return
    for name, member in command.commands.items():
        yield from _commands(member, [*words, name])


def _summary(command):
    return " ".join(command.help.partition("\n\n")[0].split())


def _option_tables(options):
    """A table for each heading of ``--help``. The first has the arguments and common options."""
    rows = {heading.value: [] for heading in Heading}
    for option in options:
        rows[option.rich_help_panel or Heading.COMMON.value].append(_option_row(option))
    tables = [_table(("Argument or option", "Meaning"), rows.pop(Heading.COMMON.value))]
    return tables + [_table((title, "Meaning"), each) for title, each in rows.items() if each]


def _option_row(option):
    if option.param_type_name == "argument":
        return f"`{option.metavar}`", option.help or ""
    flags = " / ".join([*option.opts, *option.secondary_opts])
    return f"`{flags}`" if option.is_flag else f"`{flags} {option.metavar}`", option.help or ""


def python_page():
    lines = ["# Python functions and classes", NOTICE]
    lines.append(
        "These names, and those that the other pages show, are kept from release to release."
    )
    for suffix in MODULES:
        module = import_module(f"distlbp{suffix}")
        names = sorted(set(module.__all__) - _INTERNAL_NAMES, key=str.lower)
        members = {name: getattr(module, name) for name in names}
        members = {name: each for name, each in members.items() if callable(each)}
        full_names = {name: f"{module.__name__}.{name}" for name in members}
        links = (f"[`{name}`](#{_anchor(full)})" for name, full in full_names.items())
        lines += [f"## {module.__name__}", ", ".join(links)]
        for name, member in members.items():
            lines += [f"### {full_names[name]}", *_describe(name, member)]
            for method_name, method in _public_methods(member):
                lines += [f"#### {name}.{method_name}", *_describe(method_name, method)]
    return "\n\n".join(lines) + "\n"


def _public_methods(member):
    if member.__name__ in _USERS_METHODS:
        return [(name, getattr(member, name)) for name in _USERS_METHODS[member.__name__]]
    own = sorted(vars(member).items()) if inspect.isclass(member) else ()
    return [(n, m) for n, m in own if not n.startswith("_") and inspect.isfunction(m) and m.__doc__]


def _describe(name, member):
    """The paragraphs for one function or class. Its examples stay in its docstring."""
    takes_run_options = member in (distlbp.run, distlbp.estimate)
    parameters = "source, out, **options" if takes_run_options else None
    paragraphs = []
    if _has_own_signature(member):
        paragraphs.append(f"`{name}({parameters or _parameters(member)})`")
    introduction, *sections = _SECTION.split(inspect.cleandoc(member.__doc__ or ""))
    paragraphs.append(_text(introduction.partition(">>>")[0]))
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title in _LISTS:
            rows = list(_entries(body))
            if takes_run_options:
                rows = [row for row in rows if row[0].strip("`") not in RUN_OPTIONS]
                rows.append(("`**options`", "[those of `run`](#the-options-of-run)"))
            paragraphs.append(_table((title.removesuffix("s"), "Meaning"), rows))
        elif title != "Examples":
            paragraphs.append(f"**{title}:** {_text(' '.join(body.split()))}")
    if member is distlbp.run:
        paragraphs += _run_options()
    return list(filter(None, paragraphs))


def _run_options():
    """The keyword of each of the command's options, which are described once, with the command."""
    rows = [(f"`{key}`", f"`{option.usage}`") for key, option in RUN_OPTIONS.items()]
    return [
        "#### The options of run",
        "Each is an option of [the command](commands.md#run), and a key of its TOML file. Where "
        "the command takes `NAME=VALUE`, give a dictionary, as in "
        '`settings={"lbp-chi2.radius": 1}`. A flag is `True` or `False`.',
        _table(("Keyword", "On the command line"), rows),
    ]


def _has_own_signature(member):
    """Not so for errors, whose signature is Python's, nor for methods and other pydantic models."""
    is_class = inspect.isclass(member)
    return not is_class or not (issubclass(member, Exception) or hasattr(member, "model_fields"))


def _parameters(member):
    """The signature without its types, and with only those defaults that read as they are typed."""
    kept = []
    for parameter in inspect.signature(member).parameters.values():
        is_plain = isinstance(parameter.default, str | int | float | tuple | None)
        default = parameter.default if is_plain or parameter.default is parameter.empty else ...
        if parameter.name != "self":
            kept.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(kept))[1:-1].replace("Ellipsis", "...")


def _entries(section):
    """The names and meanings in a section, whose further lines are indented."""
    for entry in re.split(r"\n(?=\S)", section.strip()):
        first, _, rest = entry.partition("\n")
        names, _, meaning = first.partition(" : ")
        yield ", ".join(f"`{name}`" for name in names.split(", ")), f"{meaning} {rest}"


def _table(titles, rows):
    def line(cells):
        cells = (" ".join(_text(cell).split()).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(cells)} |"

    return "\n".join([line(titles), "|---" * len(titles) + "|", *map(line, rows)])


def _text(text):
    """As Markdown: code has single backticks, and outside code no character is markup."""
    parts = text.strip().replace("``", "`").split("`")
    parts[::2] = [re.sub(r"([*<])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def _anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def pages():
    return {FOLDER / "commands.md": commands_page(), FOLDER / "python.md": python_page()}


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, encoding="utf-8")
