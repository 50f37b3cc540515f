"""The FPIR of a gallery with a few degraded entries, for strangers who are degraded alike.

Takes a model, and faces with a split into train and test, such as LFW's development split.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import distlbp
from benchmarks.common import print_header, print_row
from distlbp.images.mesh import with_meshes_in_memory
from distlbp.stages.ingest import as_faces
from distlbp.stages.model import Model
from distlbp.stores.samples import select, select_where, table_of
from distlbp.variables import QUALITY_COLUMNS

FPIR = 0.01
POOR_ENTRIES = 20
#: Mild levels too: those faces still get identities, and so are the harder case.
LEVELS = {
    "noise": (2, 3, 4, 5, 7, 10, 25),
    "blur": (1, 1.5, 3),
    "small": (2, 4),
    "jpeg": (30, 10),
    "dark": (0.4, 0.1),
}
DAMAGES = [
    {},
    *({kind: level} for kind in LEVELS for level in LEVELS[kind]),
    {"dark": 0.5, "noise": 3},
]


def features_of(model, faces):
    if model.mesher:
        faces = with_meshes_in_memory(faces, model.mesher)
    return distlbp.encode(model, faces).compute()


def rates(found):
    """The shares of probes that reach the threshold, that get a decision, and that get a name."""
    probes = [probe for probe in found.probes if probe.hits]
    return [
        np.mean([probe.hits[0].score >= found.threshold for probe in probes]),
        np.mean([not probe.reason for probe in probes]),
        np.mean([probe.identity is not None for probe in probes]),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("faces", help="a faces store or a manifest")
    options = parser.parse_args()
    model = Model.open(options.model)
    faces = select_where(as_faces(options.faces), "split == 'test'")
    subjects = table_of(faces)["subject"]
    # One image of each person: a third of them strangers, and a few to be enrolled degraded.
    people = np.random.default_rng(0).permutation(np.flatnonzero(~pd.Index(subjects).duplicated()))
    strangers, poor, good = map(
        np.sort, np.split(people, np.cumsum([len(people) // 3, POOR_ENTRIES]))
    )
    clean = features_of(model, select(faces, good))

    print(f"{len(good):,} clean and {POOR_ENTRIES} degraded entries, {len(strangers):,} strangers.")
    titles = "Reach the threshold", "Get a decision", "FPIR", "FPIR, entries not measured"
    print_header(f"Damage, at a stated FPIR of {FPIR}", *titles)
    with tempfile.TemporaryDirectory() as folder:
        measured = distlbp.Gallery(Path(folder, "measured"))
        measured.enroll(clean, model=model)
        # As a gallery that was enrolled before quality was measured.
        unmeasured = distlbp.Gallery(Path(folder, "unmeasured"))
        unmeasured.enroll(clean.drop_vars(QUALITY_COLUMNS, errors="ignore"), model=model)
        for damage in DAMAGES:
            sets = [select(faces, rows) for rows in (poor, strangers)]
            if damage:
                sets = [distlbp.degrade(each, **damage) for each in sets]
            entries, probes = (features_of(model, each) for each in sets)
            measured.enroll(entries)
            unmeasured.enroll(entries.drop_vars(QUALITY_COLUMNS, errors="ignore"))
            shares = rates(measured.search(probes, top=1, fpir=FPIR))
            shares.append(rates(unmeasured.search(probes, top=1, fpir=FPIR))[-1])
            name = ", ".join(f"{kind}={level}" for kind, level in damage.items()) or "None"
            print_row(name, *(f"{share:.3f}" for share in shares))
            for gallery in (measured, unmeasured):
                gallery.remove(subjects.iloc[poor], missing_ok=True)


if __name__ == "__main__":
    main()
