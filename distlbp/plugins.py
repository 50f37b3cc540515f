"""Finding parts by name, whether built in, installed, or registered by the user's own code."""

import ast
import importlib
import inspect
import os
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache, partial
from importlib.metadata import entry_points
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Generic, TypeVar

import numpy as np

from distlbp.errors import DistlbpError, check_label
from distlbp.fingerprints import fingerprint

Kind = TypeVar("Kind")

ENTRY_POINTS = "distlbp.plugins"
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class Registry(Generic[Kind]):
    """The classes of one kind of part. Each has a `name`, and a `revision` or None."""

    def __init__(self, noun: str, *built_in: type[Kind]) -> None:
        self.noun = noun
        self.parts: dict[str, type[Kind]] = {vars(part)["name"]: part for part in built_in}
        self.built_in = tuple(self.parts)

    def __getitem__(self, name: str) -> type[Kind]:
        key = plain_name(name)
        if key not in self.parts:
            _load_installed()
        if key not in self.parts:
            raise DistlbpError(
                f"There is no {self.noun} {name!r}. Choose from {', '.join(self.parts)}, or "
                "install the plug-in that adds it, or name it with `plugins`."
            )
        return self.parts[key]

    def add(self, name: str, part: Any, revision: int | None) -> None:
        """Register a plug-in's class, in place of any that a notebook's cell made earlier."""
        part.name, part.revision = plain_name(name), revision
        check_label(part.name)
        if part.name in self.built_in:
            raise DistlbpError(f"distlbp has its own {self.noun} {name}. Choose another name.")
        revision_of(part)  # Read the source now, before its file can be edited.
        self.parts[part.name] = part


def plain_name(name: object) -> str:
    return str(name).strip().lower().replace("_", "-")


def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Run a Python file, or import a module, that registers parts.

    A file's functions travel to the workers, which therefore need no copy of it.
    """
    path = os.path.expanduser(plugin)
    try:
        if os.path.isfile(path) or path.endswith(".py"):
            _run_file(os.path.abspath(path), Path(path).read_bytes())
        else:
            importlib.import_module(path)
    except (ImportError, OSError, SyntaxError) as error:
        raise DistlbpError(f"Cannot load the plug-in {plugin}: {error}") from error


def revision_of(part: Any) -> int | str:
    """A class's own number, or else a fingerprint of its source and of all that it uses."""
    return part.revision or fingerprint(list(_definition(part, part.__module__, set())))


@lru_cache(maxsize=1)
def _run_file(path: str, source: bytes) -> None:
    """Not twice in a row, though a command names its plug-ins at several steps."""
    module, program = ModuleType("distlbp_plugin"), compile(source, path, "exec")
    module.__file__ = path
    # Classes look their module up while they are made. Without it later, they pickle by value.
    sys.modules[module.__name__] = module
    try:
        exec(program, vars(module))
    finally:
        del sys.modules[module.__name__]


@cache
def _load_installed() -> None:
    for entry in entry_points(group=ENTRY_POINTS):
        load_plugin(entry.module)


def _definition(value: Any, home: str, seen: set[int]) -> Iterator[str]:
    """Texts that change with what `value` does. Libraries count by name alone."""
    value = inspect.unwrap(value) if callable(value) and not inspect.isclass(value) else value
    uses: list[Any] = []
    if isinstance(value, FunctionType | type | ModuleType):
        if id(value) in seen or not _is_users(value, home):
            yield value.__name__
            return
        seen.add(id(value))
    if isinstance(value, FunctionType):
        yield _source(value.__code__)
        names = sorted(_names(value.__code__))
        uses = [value.__globals__[name] for name in names if name in value.__globals__]
        modules = [each for each in uses if inspect.ismodule(each) and _is_users(each, home)]
        uses += [vars(module)[name] for module in modules for name in names if name in vars(module)]
        uses += [cell.cell_contents for cell in value.__closure__ or ()]
        uses += [value.__defaults__, value.__kwdefaults__]
    elif isinstance(value, type):
        members = sorted(vars(value).items())
        uses = [*value.__bases__, *(each for name, each in members if _is_written(name, each))]
    elif isinstance(value, property):
        uses = [value.fget]
    elif isinstance(value, partial):
        uses = [value.func, value.args, value.keywords]
    elif isinstance(value, list | tuple | Mapping):
        uses = list(value.items() if isinstance(value, Mapping) else value)
    elif not isinstance(value, ModuleType):
        yield repr(value) if isinstance(value, str | float | int | None) else _content(value)
    for each in uses:
        yield from _definition(each, home, seen)


def _content(value: Any) -> str:
    from dask.tokenize import tokenize

    return fingerprint(value) if isinstance(value, np.ndarray) else tokenize(value)


def _is_users(value: Any, home: str) -> bool:
    name = value.__name__ if inspect.ismodule(value) else str(value.__module__)
    package, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
    is_loose = package != "distlbp" and file and not file.startswith(_LIBRARY_FOLDERS)
    return package == home.partition(".")[0] or bool(is_loose)


def _is_written(name: str, member: Any) -> bool:
    """Whether a class has this member from its author, and not from pydantic or the registry."""
    is_code = isinstance(member, FunctionType | staticmethod | classmethod | property)
    is_added = name in ("name", "revision", "model_config") or name.startswith("_")
    return not name.startswith("__") and (is_code or not is_added)


def _names(code: CodeType) -> set[str]:
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)


@cache
def _source(code: CodeType) -> str:
    """Without comments, docstring and decorators, so that it can move to another file."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    except (OSError, SyntaxError, ValueError):  # Typed at a prompt, or a lambda among other code.
        constants = [_source(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
        return f"{code.co_code.hex()} {code.co_names} {constants}"
    if isinstance(function, ast.FunctionDef):
        function.decorator_list = []
        function.body = function.body[bool(ast.get_docstring(function)) :] or function.body
    return ast.unparse(function)
