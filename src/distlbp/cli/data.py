"""Commands that get a set of faces, or look it over."""

import json
from typing import Annotated, Literal

from distlbp.cli import options as o
from distlbp.cli.console import printable, showing_progress
from distlbp.cli.session import Cluster

_LISTED = 20


def audit(
    cluster: Cluster,
    source: o.Source,
    pattern: o.Pattern = None,
    detect: o.Detect = False,
    detector: o.Detector = None,
    as_json: o.Json = False,
) -> None:
    """List copies, blank and uncropped images, odd sizes and landmarks, and train-test overlap."""
    from distlbp.stages.audit import FINDINGS, audit

    with cluster.session([source]):
        findings = audit(source, pattern=pattern, detect=detect, detector=detector)
    if as_json:
        print(json.dumps(findings))
        return
    for kind, entries in findings.items():
        print(f"{FINDINGS[kind].capitalize()}: {len(entries):,}")
        for entry in entries[:_LISTED]:
            print(printable(f"  {', '.join(entry['paths'])}: {entry['reason']}"))
        if len(entries) > _LISTED:
            print(f"  and {len(entries) - _LISTED:,} more, which --json lists")


def fetch(
    name: Annotated[Literal["olivetti"], o.argument("NAME", "olivetti: 400 faces of 40 people.")],
    out: Annotated[str | None, o.option("--out", "DIR", "By default a folder called NAME.")] = None,
) -> None:
    """Download a public set of faces, and print the path of its manifest."""
    from distlbp.datasets.olivetti import fetch_olivetti

    with showing_progress():
        print(printable(str(fetch_olivetti(out or name))))
