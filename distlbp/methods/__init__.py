"""A method is a preset of parts: a view of the face, a code, histograms of it, and a scoring."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import xarray as xr

from distlbp.codes import CODES
from distlbp.errors import DistlbpError, check_type
from distlbp.faces import FaceBlock
from distlbp.methods import spot_check
from distlbp.methods.base import Cosine, Method, Scoring
from distlbp.methods.boosted import LbpBoost, MblbpBoost, Stumps
from distlbp.methods.grids import CbpLpp, Gabor, LbpChi2
from distlbp.methods.highdim_lbp import HighdimLbp
from distlbp.methods.onnx import Onnx
from distlbp.methods.scorings import ChiSquareScoring, JointBayes, Lpp
from distlbp.methods.training import Training
from distlbp.parts import Exhibit, Part, validated
from distlbp.plugins import (
    Registry,
    accepts_revision,
    check_registration,
    plain_name,
    unnumbered_plugins,
)
from distlbp.runtime.progress import log

__all__ = [
    "METHODS",
    "SCORINGS",
    "Exhibit",
    "FaceBlock",
    "Method",
    "Scoring",
    "Training",
    "make_method",
    "register",
]

Class = TypeVar("Class", bound=type[Method] | type[Scoring])

METHODS: Registry[Method] = Registry(
    "method", MblbpBoost, LbpChi2, LbpBoost, CbpLpp, HighdimLbp, Gabor, Onnx
)
SCORINGS: Registry[Scoring] = Registry("scoring", Stumps, JointBayes, Lpp, ChiSquareScoring, Cosine)
#: For each field of a method that holds a part, the registry of such parts.
_PART_REGISTRIES: dict[str, Registry[Any]] = {"code": CODES, "scoring": SCORINGS}


def register(name: str, *, revision: int | None = None) -> Callable[[Class], Class]:
    """A class decorator that makes a `Method` or a `Scoring` of your own available under `name`.

    `revision` is as for `codes.register`.

    Examples
    --------
    >>> @register("pixels")
    ... class Pixels(Method):
    ...     side: int = 16
    ...
    ...     def extract(self, learnt, faces):
    ...         return faces.view((self.side, self.side), self.preprocess).reshape(len(faces), -1)
    >>> make_method("pixels", {"side": "8", "scoring": "lpp"}).side
    8
    """
    check_registration(name, revision)

    def add(part: Class) -> Class:
        is_part = isinstance(part, type) and issubclass(part, Method | Scoring)
        if not is_part or part.__abstractmethods__:
            raise DistlbpError(
                f"{name} must be a subclass of Method with `extract`, or of Scoring with "
                f"`comparator`; got {part!r}."
            )
        registry = METHODS if issubclass(part, Method) else SCORINGS
        registry.add(name, part, revision)
        return part

    return add


def make_method(method: str | Method, settings: Mapping[str, Any] | None = None) -> Method:
    """Create the method of this name, with the parameters in `settings`.

    A setting may be a value, or text as on the command line. A `preset` among them is applied
    first. The parameters of the method's code and scoring are set like its own.

    Examples
    --------
    >>> method = make_method("lbp-chi2", {"grid": "8x8", "code": "cbp", "threshold": 3})
    >>> method.grid, method.code.threshold
    ((8, 8), 3)
    """
    check_type("method", method, str | Method, "a method's name or an instance of Method")
    check_type("settings", settings, Mapping | None, "a dict of parameters")
    if isinstance(method, str):
        method = validated(METHODS[method], {}, f"{method}.")
    given = {plain_name(key).replace("-", "_"): value for key, value in (settings or {}).items()}
    preset = given.pop("preset", None)
    if preset is not None:
        given = _preset_settings(method, preset) | given

    values = dict(method)
    known = list(values)
    for field, default in method.parts.items():
        kind = _PART_REGISTRIES[field][given.pop(field)] if field in given else type(default)
        clashes = [name for name in kind.model_fields if name in known]
        if clashes:
            raise DistlbpError(
                f"{method.name} has its own parameter {clashes[0]}. Rename that of {kind.name}."
            )
        known += kind.model_fields
        usual = dict(default) if kind is type(default) else method.part_defaults.get(kind.name, {})
        chosen = {name: given.pop(name) for name in kind.model_fields if name in given}
        values[field] = validated(kind, usual | chosen, f"{method.name}.")

    unknown = [name for name in given if name not in known]
    if unknown:
        raise DistlbpError(
            f"{method.name} has no parameter {unknown[0]!r}. "
            f"Its parameters: {', '.join(sorted(known))}."
        )
    return validated(type(method), values | given, f"{method.name}.")


def _preset_settings(method: Method, preset: str) -> dict[str, Any]:
    if plain_name(preset) not in method.presets:
        known = ", ".join(method.presets) or "none"
        raise DistlbpError(f"{method.name} has no preset {preset!r}. Its presets: {known}.")
    return method.presets[plain_name(preset)]


class FusedMethod(Method):
    """Stands for the method of a fused model. It is in no registry, and cannot be trained."""

    name = "fusion"

    def extract(self, learnt: Any, faces: FaceBlock) -> Any:
        raise DistlbpError("A fusion has no rows of its own. Use `fuse`.")


def is_fusion(attrs: Mapping[str, Any]) -> bool:
    """Whether these are the attributes of a fused model."""
    return attrs["method"] == FusedMethod.name and "members" in attrs


def stored_method(model: xr.Dataset) -> Method:
    """The method that encodes as a model's did when it was trained.

    Refuses a model whose plug-in is missing, has another revision, or fails the spot check. The
    members of a fusion are models of their own, and are not looked at.
    """
    spec = model.attrs
    if is_fusion(spec):
        return FusedMethod()
    kind = METHODS[spec["method"]]
    parameters = spec["parameters"] | _parameters_of_revision(kind, spec["revision"])
    for field, registry in _PART_REGISTRIES.items():
        if field in kind.model_fields:
            name = parameters.get(field, kind.model_fields[field].default.name)
            revision = spec.get("part_revisions", {}).get(field, 1)
            parameters |= _parameters_of_revision(registry[name], revision)
    method = make_method(kind.name, parameters)

    plugins = " and ".join(vars(plugin)["name"] for plugin in unnumbered_plugins(method))
    if failure := method.spot_check_failure(model):
        raise DistlbpError(
            f"This model was made by another version of {plugins or method.name}, which has "
            f"changed since: it {failure}. Go back to that version, or train again."
        )
    if plugins and spot_check.IMAGES not in model:
        log.warning(
            "This model has no spot check, so an edit to %s since its training would go unnoticed. "
            "Training again adds one.",
            plugins,
        )
    return method


def _parameters_of_revision(part: type[Part], revision: int | str) -> dict[str, Any]:
    """The parameters that make a part encode as its `revision` did."""
    if not accepts_revision(part, revision):
        raise DistlbpError(
            f"This model was made by revision {revision} of {part.name}, which has changed since. "
            "Go back to that version, or train again."
        )
    return {} if isinstance(revision, str) else part.earlier_revisions.get(revision, {})
