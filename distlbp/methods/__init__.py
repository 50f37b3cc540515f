"""A method is a preset of parts: a view of the face, a code, histograms of it, and a scoring."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from distlbp.codes import CODES
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock
from distlbp.methods.base import Cosine, Method, Scoring
from distlbp.methods.boosted import LbpBoost, MblbpBoost, Stumps
from distlbp.methods.grids import CbpLpp, Gabor, LbpChi2
from distlbp.methods.highdim_lbp import HighdimLbp
from distlbp.methods.scorings import ChiSquareScoring, JointBayes, Lpp
from distlbp.methods.training import Training
from distlbp.parts import Exhibit, Part, validated
from distlbp.plugins import Registry, plain_name, revision_of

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
    "method", MblbpBoost, LbpChi2, LbpBoost, CbpLpp, HighdimLbp, Gabor
)
SCORINGS: Registry[Scoring] = Registry("scoring", Stumps, JointBayes, Lpp, ChiSquareScoring, Cosine)
#: The fields of a method that hold parts.
_SLOTS: dict[str, Registry[Any]] = {"code": CODES, "scoring": SCORINGS}


def register(name: str, *, revision: int | None = None) -> Callable[[Class], Class]:
    """Name a subclass of `Method` or of `Scoring`. `revision` is as for `codes.register`.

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

    def add(part: Class) -> Class:
        if not issubclass(part, Method | Scoring) or part.__abstractmethods__:
            raise DistlbpError(f"{name} must be a Method with `extract`, or a whole Scoring.")
        (METHODS if issubclass(part, Method) else SCORINGS).add(name, part, revision)
        return part

    return add


def make_method(method: str | Method, settings: Mapping[str, Any] | None = None) -> Method:
    """A method with any `preset` and then the other settings, which may be values or text.

    The parameters of its code and its scoring are set like its own.

    Examples
    --------
    >>> method = make_method("lbp-chi2", {"grid": "8x8", "code": "cbp", "threshold": 3})
    >>> method.grid, method.code.threshold
    ((8, 8), 3)
    """
    if isinstance(method, str):
        method = validated(METHODS[method], {}, f"{method}.")
    given = {plain_name(key).replace("-", "_"): value for key, value in (settings or {}).items()}
    if (preset := given.pop("preset", None)) is not None:
        if plain_name(preset) not in method.presets:
            known = ", ".join(method.presets) or "none"
            raise DistlbpError(f"{method.name} has no preset {preset!r}. Its presets: {known}.")
        given = method.presets[plain_name(preset)] | given
    values, prefix = dict(method), f"{method.name}."
    names = list(values)
    for slot, part in method.parts.items():
        kind = _SLOTS[slot][given.pop(slot)] if slot in given else type(part)
        if taken := [name for name in kind.model_fields if name in names]:
            raise DistlbpError(
                f"{method.name} has its own parameter {taken[0]}. Rename that of {kind.name}."
            )
        names += kind.model_fields
        start = dict(part) if kind is type(part) else method.part_defaults.get(kind.name, {})
        own = {name: given.pop(name) for name in kind.model_fields if name in given}
        values[slot] = validated(kind, start | own, prefix)
    if unknown := [name for name in given if name not in names]:
        raise DistlbpError(
            f"{method.name} has no parameter {unknown[0]!r}. "
            f"Its parameters: {', '.join(sorted(names))}."
        )
    return validated(type(method), values | given, prefix)


class Fusion(Method):
    """Stands for the method of a fused model. It is in no registry, and cannot be trained."""

    name = "fusion"

    def extract(self, learnt: Any, faces: FaceBlock) -> Any:
        raise DistlbpError("A fusion has no rows of its own. Use `fuse`.")


def is_fusion(spec: Mapping[str, Any]) -> bool:
    return spec["method"] == Fusion.name and "members" in spec


def stored_method(spec: Mapping[str, Any]) -> Method:
    """The method that encodes as the one with this `Method.spec` did."""
    if is_fusion(spec):
        for member in spec["members"]:
            stored_method(member)  # Refuse a member that could not encode.
        return Fusion()
    kind, parameters = METHODS[spec["method"]], dict(spec["parameters"])
    parameters |= _as_revision(kind, spec["revision"])
    for slot in _SLOTS.keys() & kind.model_fields:
        name = parameters.get(slot, kind.model_fields[slot].default.name)
        parameters |= _as_revision(_SLOTS[slot][name], spec.get("part_revisions", {}).get(slot, 1))
    return make_method(kind.name, parameters)


def _as_revision(part: type[Part], revision: Any) -> dict[str, Any]:
    if revision != revision_of(part) and revision not in part.earlier_revisions:
        raise DistlbpError(
            f"This model was made by revision {revision} of {part.name}, which has changed since. "
            "Go back to that version, or train again."
        )
    return part.earlier_revisions.get(revision, {})
