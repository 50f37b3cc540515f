"""A fingerprint of a plug-in's source, which tells when its results must be computed again.

The source is the file that registered the plug-in, with the user's own modules that it imports.
In a notebook it is the cell that did, with the cells that define the names which that cell uses.
The values of the globals that their functions read count too. A fingerprint that changes without
need costs only time: no model is ever refused because of it.
"""

import ast
import importlib.util
import inspect
import linecache
import pickle
import symtable
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

from distlbp.fingerprints import digest, fingerprint

Namespace = dict[str, Any]

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
#: Where IPython keeps the text of every cell that it has run.
_CELL_HISTORY = "_ih"


class PluginSource:
    """The user's code that is running when this is made, which is the code that registers."""

    def __init__(self) -> None:
        self._files: list[tuple[Path, Namespace]] = []
        self._cells: list[tuple[str, Namespace]] = []
        self._is_readable = True
        #: The arguments of any function that builds the plug-in.
        self._closure: list[str] = []
        for frame in _registering_frames():
            self._add_frame(frame)
        # Python goes on running this text after its file has been edited.
        self._as_registered = [code.digest for code, _ in self._read()]

    def fingerprint(self) -> str:
        """Never twice the same if there is no text to read, as at Python's own prompt."""
        if not self._is_readable:
            return uuid.uuid4().hex
        current = []
        for code, namespace in self._read():
            names = sorted(code.read_by_functions & namespace.keys())
            current.append([code.digest, [_value_digest(namespace[name]) for name in names]])
        return fingerprint(self._as_registered, self._closure, current)

    def _add_frame(self, frame: FrameType) -> None:
        namespace = frame.f_globals
        filename = frame.f_code.co_filename
        cell = "".join(linecache.getlines(filename)).strip()
        if filename == namespace.get("__file__") and Path(filename).is_file():
            self._files.append((Path(filename).absolute(), namespace))
        elif cell and cell in _cell_history(namespace):
            self._cells.append((cell, namespace))
        else:
            self._is_readable = False
        for name in frame.f_code.co_cellvars:
            self._closure.append(_value_digest(frame.f_locals.get(name)))

    def _read(self) -> Iterator[tuple["_ParsedCode", Namespace]]:
        """Each cell and file of the source as it is at present, with its globals."""
        pending = [(path, _package(namespace), namespace) for path, namespace in self._files]
        # An installed plug-in's own package lies among the libraries.
        own_packages = {package.partition(".")[0] for _, package, _ in pending}
        for cell, namespace in self._cells:
            for code in _cells_used_by(cell, namespace):
                yield code, namespace
                pending += _imported_files(code, "", own_packages)
        seen = set()
        while pending:
            path, package, namespace = pending.pop(0)
            if path in seen or not path.is_file():
                continue
            seen.add(path)
            code = _parse(path.read_bytes())
            yield code, namespace
            pending += _imported_files(code, package, own_packages)


@dataclass(frozen=True)
class _ParsedCode:
    """What a file or a cell says.

    Attributes
    ----------
    digest : of its syntax tree, so that comments and layout do not count
    imports : the dotted names that it imports anywhere; relative ones start with dots
    defines, reads : the globals that it binds, and those that it uses
    read_by_functions : those that it uses inside functions and classes
    """

    digest: str
    imports: tuple[str, ...] = ()
    defines: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()
    read_by_functions: frozenset[str] = frozenset()


@lru_cache(maxsize=1024)
def _parse(source: bytes) -> _ParsedCode:
    try:
        tree = ast.parse(source)
        top_level = symtable.symtable(ast.unparse(tree), "<plug-in>", "exec")
    except (SyntaxError, ValueError):  # A compiled module, or a cell that failed.
        return _ParsedCode(digest(source))
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            imports += [prefix + alias.name for alias in node.names]
    symbols = top_level.get_symbols()
    defines = frozenset(s.get_name() for s in symbols if s.is_assigned() or s.is_imported())
    reads = frozenset(s.get_name() for s in symbols if s.is_referenced())
    nested = frozenset(_globals_of_inner_scopes(top_level))
    syntax = digest(ast.dump(tree).encode())
    return _ParsedCode(syntax, tuple(imports), defines, reads | nested, nested)


def _globals_of_inner_scopes(scope: symtable.SymbolTable) -> Iterator[str]:
    for inner in scope.get_children():
        yield from (symbol.get_name() for symbol in inner.get_symbols() if symbol.is_global())
        yield from _globals_of_inner_scopes(inner)


def _registering_frames() -> Iterator[FrameType]:
    """The caller of `register` and the user's callers of it, up to the top level of a file."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "distlbp":
        frame = frame.f_back
    caller = frame
    while frame:
        if frame is caller or not _is_library(Path(frame.f_code.co_filename)):
            yield frame
        if frame.f_locals is frame.f_globals:
            return
        frame = frame.f_back


def _cell_history(namespace: Namespace) -> list[str]:
    return [cell.strip() for cell in namespace.get(_CELL_HISTORY, ())]


def _cells_used_by(cell: str, namespace: Namespace) -> list[_ParsedCode]:
    """A cell, the last cell that defined each name which it reads, and so on for those."""
    history = [_parse(each.encode()) for each in _cell_history(namespace)]
    last_definition = {name: code for code in history for name in code.defines}
    used = [_parse(cell.encode())]
    # Any name may come from a cell with ``import *``.
    used += dict.fromkeys(c for c in history if any(name.endswith("*") for name in c.imports))
    for code in used:  # The list grows meanwhile.
        for name in sorted(code.reads & last_definition.keys()):
            if last_definition[name] not in used:
                used.append(last_definition[name])
    return used


def _imported_files(
    code: _ParsedCode, package: str, own_packages: set[str]
) -> Iterator[tuple[Path, str, Namespace]]:
    """The user's files that `code` may import, with their packages and globals. None is run."""
    for imported in code.imports:
        try:
            top, *inner = importlib.util.resolve_name(imported, package).split(".")
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            continue
        if spec is None or top == "distlbp":
            continue
        folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
        files = [Path(spec.origin)] if spec.origin and spec.has_location else []
        if top not in own_packages and any(_is_library(path) for path in files + folders):
            continue
        for file in files:
            yield file, top if folders else "", _loaded_globals(top)
        parent = top
        for name in inner:
            module = f"{parent}.{name}"
            for folder in folders:
                yield folder / f"{name}.py", parent, _loaded_globals(module)
                yield folder / name / "__init__.py", module, _loaded_globals(module)
            folders = [folder / name for folder in folders]
            parent = module


def _package(namespace: Namespace) -> str:
    return str(namespace.get("__package__") or "")


def _loaded_globals(module: str) -> Namespace:
    return getattr(sys.modules.get(module), "__dict__", {})


def _is_library(path: Path) -> bool:
    is_frozen = path.name.startswith("<frozen ")
    is_installed = not _PACKAGE_FOLDERS.isdisjoint(path.parts)
    return is_frozen or is_installed or path.is_relative_to(_STANDARD_LIBRARY)


def _value_digest(value: Any) -> str:
    """Empty for what cannot be pickled, such as a lock or a network's session."""
    if isinstance(value, set | frozenset):
        value = sorted(map(repr, value))  # Their order differs from process to process.
    try:
        return digest(pickle.dumps(value))
    except Exception:  # Objects refuse with any kind of error.
        return ""
