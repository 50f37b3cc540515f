"""For stages that can spare work by looking at an earlier attempt's plan before they build."""

from dataclasses import replace
from typing import Any

from distlbp.locations import Location, PathLike
from distlbp.stores.building import Build
from distlbp.stores.checked import intact_json, read_json, write_json
from distlbp.stores.store import PLAN, is_store


def latest_plan(path: PathLike) -> dict[str, Any]:
    """The plan of the store at `path`, or of its unfinished successor. Empty if there is none."""
    store = Location.of(path).followed()
    folders = filter(is_store, (store.parent / f"{store.name}.next", store))
    return next(filter(None, (intact_json(folder / PLAN) for folder in folders)), {})


def with_fingerprint(build: Build, fingerprint: str) -> Build:
    """Give a build its final fingerprint, which it learnt by doing its work."""
    if fingerprint != build.fingerprint:
        build.claim.confirm()
        plan = build.folder / PLAN
        write_json(plan, read_json(plan) | {"fingerprint": fingerprint})
    return replace(build, fingerprint=fingerprint)
