"""Finding parts by name, whether built in, installed, or registered by the user's own code.

A plug-in is *numbered* if it was registered with ``revision=N``, and then that number alone says
when it has changed. For any other, `source_fingerprints` says when to compute again, and the spot
check of `methods.spot_check` whether a stored model still fits it.
"""

import importlib
import os
import pickle
import sys
from functools import cache, lru_cache
from importlib.metadata import entry_points
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from distlbp.errors import DistlbpError, check_label, check_type
from distlbp.plugin_source import PluginSource

Kind = TypeVar("Kind")
#: By the registry's noun and the plug-in's name: its pickled class, or why it has no pickle.
PackedPlugins = dict[tuple[str, str], bytes | str]

ENTRY_POINTS = "distlbp.plugins"
#: What stores record as the revision of a plug-in that has no number. Any text means the same.
UNNUMBERED = "unnumbered"

_registries: list["Registry[Any]"] = []
#: Not an attribute of the classes, which would take it along to the workers.
_sources: "WeakKeyDictionary[type, PluginSource]" = WeakKeyDictionary()
_received: PackedPlugins = {}


class Registry(Generic[Kind]):
    """The classes of one kind of part, by name. `noun` is what messages call that kind."""

    def __init__(self, noun: str, *built_in: type[Kind]) -> None:
        self.noun = noun
        self.parts: dict[str, type[Kind]] = {vars(part)["name"]: part for part in built_in}
        self.built_in = tuple(self.parts)
        _registries.append(self)

    def __getitem__(self, name: str) -> type[Kind]:
        check_type(self.noun, name, str, "a name")
        key = plain_name(name)
        if key not in self.parts:
            _load_installed()
        if key in self.parts:
            return self.parts[key]
        packed = _received.get((self.noun, key))
        if packed is None:
            raise DistlbpError(
                f"There is no {self.noun} {name!r}. Choose from {', '.join(self.parts)}, or "
                "install the plug-in that adds it, or name it with `plugins`."
            )
        if isinstance(packed, str):
            raise DistlbpError(
                f"The {self.noun} {key} cannot be sent to another process: {packed}. Put it into "
                "a module that the process can import, or use one process."
            )
        part: type[Kind] = pickle.loads(packed)
        return part

    def add(self, name: str, part: Any, revision: int | None) -> None:
        """Register a plug-in's class, in place of any earlier one of that name."""
        key = plain_name(name)
        check_label(key)
        if key in self.built_in:
            raise DistlbpError(f"distlbp has its own {self.noun} {name}. Choose another name.")
        part.name = key
        part.revision = int(revision) if revision else None
        if part.revision is None:
            _sources[part] = PluginSource()
        self.parts[key] = part


def plain_name(name: object) -> str:
    """A name as the registries spell it: in lower case, with hyphens."""
    return str(name).strip().lower().replace("_", "-")


def check_registration(name: Any, revision: Any) -> None:
    """Check the arguments that every `register` takes."""
    check_type("name", name, str, 'text, as in @register("mine")')
    check_type("revision", revision, Integral | None, "a whole number")


def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Run a Python file, or import a module, that registers codes, methods or comparators.

    A file's functions travel to the workers, which therefore need no copy of it.
    """
    check_type("plugin", plugin, str | os.PathLike, "a file's path or a module's name")
    path = os.path.expanduser(plugin)
    try:
        if os.path.isfile(path) or path.endswith(".py"):
            _run_file(os.path.abspath(path), Path(path).read_bytes())
        else:
            importlib.import_module(path)
    except (ImportError, OSError, SyntaxError) as error:
        raise DistlbpError(f"Cannot load the plug-in {plugin}: {error}") from error


def revision_of(part: Any) -> int | str:
    """What a store records as the revision of a part's class."""
    return part.revision or UNNUMBERED


def accepts_revision(part: Any, stored: int | str) -> bool:
    """Whether a part's class may be used with what its revision `stored` made.

    What an unnumbered plug-in made is left to the spot check.
    """
    earlier = getattr(part, "earlier_revisions", {})
    return isinstance(stored, str) or stored == part.revision or stored in earlier


def unnumbered_plugins(part: Any) -> list[type]:
    """The classes without a revision among a method or a comparator and the parts inside it."""
    found = [type(part)] if part.revision is None else []
    for value in vars(part).values():
        if hasattr(type(value), "revision"):
            found += unnumbered_plugins(value)
    return found


def source_fingerprints(part: Any) -> list[str]:
    """Fingerprints of the source of those plug-ins, for the key of whatever caches their results.

    They say nothing about whether two results may be compared, so no identity includes them.
    """
    return [_source_of(plugin).fingerprint() for plugin in unnumbered_plugins(part)]


def pack_plugins() -> PackedPlugins:
    """Every plug-in that this process knows, for `receive_plugins` in another."""
    import cloudpickle

    packed = dict(_received)
    for registry in _registries:
        for name in registry.parts.keys() - registry.built_in:
            try:
                packed[registry.noun, name] = cloudpickle.dumps(registry.parts[name])
            except Exception as error:  # It matters only if that plug-in is then asked for.
                packed[registry.noun, name] = str(error)
    return packed


def receive_plugins(packed: PackedPlugins) -> None:
    """Let the registries fall back on these for names that this process has not registered."""
    _received.update(packed)


def _source_of(plugin: type) -> PluginSource:
    if plugin not in _sources:
        raise DistlbpError(f"{plugin.__name__} is not registered in this process. Register it.")
    return _sources[plugin]


@lru_cache(maxsize=1)
def _run_file(path: str, source: bytes) -> None:
    """Cached, since a command names its plug-ins at several steps."""
    module = ModuleType("distlbp_plugin")
    module.__file__ = path
    program = compile(source, path, "exec")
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
