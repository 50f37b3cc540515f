"""The recognition methods: one file each, listed here."""

from collections.abc import Mapping
from typing import Any

from distlbp.errors import DistlbpError
from distlbp.methods.base import Method
from distlbp.methods.cbp_lpp import CbpLpp
from distlbp.methods.gabor import Gabor
from distlbp.methods.highdim_lbp import HighdimLbp
from distlbp.methods.lbp_boost import LbpBoost
from distlbp.methods.lbp_chi2 import LbpChi2
from distlbp.methods.mblbp_boost import MblbpBoost
from distlbp.methods.parameters import configure

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        MblbpBoost,
        LbpChi2,
        LbpBoost,
        CbpLpp,
        HighdimLbp,
        Gabor,
    )
}


def make_method(name: str, settings: Mapping[str, Any] | None = None) -> Method:
    """Look a method up by name and give it its parameters, as values or as text."""
    method = METHODS.get(name.strip().lower().replace("_", "-"))
    if method is None:
        raise DistlbpError(f"There is no method {name!r}. Choose from {', '.join(METHODS)}.")
    return configure(method, settings or {})


def stored_method(name: str, revision: int, parameters: Mapping[str, Any]) -> Method:
    """The method that encodes as a stored model's did. Parameters added since take defaults."""
    method = type(make_method(name))
    if revision != method.revision and revision not in method.earlier_revisions:
        raise DistlbpError(
            f"This model was made by revision {revision} of {name}, which revision "
            f"{method.revision} cannot stand in for. Use the version that made it, or train again."
        )
    return configure(method, {**parameters, **method.earlier_revisions.get(revision, {})})
