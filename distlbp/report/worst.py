"""The worst errors of each method, and their faces."""

import io
from collections.abc import Iterable
from itertools import chain, zip_longest
from typing import Any

import numpy as np
from PIL import Image

from distlbp.faces import FACE_BOX, FaceBlock, unknown_landmarks
from distlbp.locations import Location
from distlbp.report.table import Number, Table
from distlbp.stages.templates import PATH_JOINER
from distlbp.stores.faces import open_faces
from distlbp.stores.store import is_store

KINDS = {"false_accepts": "Worst false accepts", "false_rejects": "Worst false rejects"}
SHOWN = 6


def worst_errors(method: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    """Under the mask ``all``. The scores of folds share no scale, so the folds take turns."""
    by_fold = [
        [
            error | {"fold": str(number) if "folds" in method else ""}
            for error in (fold["masks"]["all"]["worst"] or {kind: []})[kind]
        ]
        for number, fold in enumerate(method.get("folds", [method]), 1)
    ]
    pairs: dict[frozenset[str], dict[str, Any]] = {}
    for error in filter(None, chain.from_iterable(zip_longest(*by_fold))):
        pairs.setdefault(frozenset([error["query"]["path"], error["target"]["path"]]), error)
    return list(pairs.values())


def worst_table(name: str, kind: str, errors: list[dict[str, Any]]) -> Table:
    rows = [
        [
            error["fold"],
            *(
                error[side][key] or ""
                for side in ("query", "target")
                for key in ("path", "subject")
            ),
            Number(error["score"], ",.6g"),
        ]
        for error in errors
    ]
    header = ["Fold", "Query", "Query subject", "Target", "Target subject", "Score"]
    return Table(f"{name}-{kind}", KINDS[kind], header, rows, most=SHOWN)


def face_pictures(
    results: dict[str, Any], folder: Location, paths: Iterable[str]
) -> dict[str, bytes]:
    """JPEG files of the face boxes, by path. A template is shown by its first image."""
    named = Location.of(results["run"]["faces"])
    moved_with_folder = not is_store(named) and is_store(folder / named.name)
    faces = open_faces(folder / named.name if moved_with_folder else named)
    rows = dict(zip(faces.table["path"], faces.rows, strict=True))
    found = {path: rows.get(path, rows.get(path.partition(PATH_JOINER)[0])) for path in paths}
    found = {path: row for path, row in found.items() if row is not None}
    crops = faces.array.take(np.array(list(found.values()), np.int64))
    boxes = FaceBlock(crops, unknown_landmarks(len(crops))).view(FACE_BOX, "none")
    return {path: _jpeg(Image.fromarray(box)) for path, box in zip(found, boxes, strict=True)}


def _jpeg(image: Image.Image) -> bytes:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=85)
    return stream.getvalue()
