"""The Olivetti faces as a folder with a manifest, through scikit-learn's loader."""

import contextlib
import io
import os
import warnings

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike
from distlbp.outputs import check_folder
from distlbp.runtime.progress import log

#: Also marks a folder as made here.
_CREDIT_FILE = "olivetti-credit.txt"
_CREDIT = """\
The Olivetti faces: 10 pictures each of 40 people, taken from 1992 to 1994.
When you use them, credit AT&T Laboratories Cambridge.
https://cam-orl.co.uk/facedatabase.html

These are the 64x64 versions from sklearn.datasets.fetch_olivetti_faces, whose
values from 0 to 1 were scaled to grey levels from 0 to 255.
"""
_TRAINING_SUBJECTS = 20


def fetch_olivetti(
    folder: PathLike, *, data_home: str | os.PathLike[str] | None = None
) -> Location:
    """Write 400 real faces as ``folder/images/SUBJECT/NN.png``, with a manifest and their credit.

    Parameters
    ----------
    folder
        A new or empty folder, or one that this function made. There, only missing files are
        written, so your changes to the manifest stay.
    data_home
        scikit-learn's cache, by default ``$SCIKIT_LEARN_DATA`` or ``~/scikit_learn_data``. The
        faces are downloaded unless they are there.

    Returns
    -------
    Location
        The manifest. The first 20 subjects have the split ``train``, the rest ``test``.
    """
    from PIL import Image

    root = Location.of(folder)
    check_folder(root, _CREDIT_FILE, "Olivetti faces")
    images, subjects = _load(data_home)
    files = {_CREDIT_FILE: _CREDIT.encode()}
    lines = ["path,subject,split\n"]
    for subject in np.unique(subjects):
        name = f"s{subject + 1:02d}"
        split = "train" if subject < _TRAINING_SUBJECTS else "test"
        for shot, image in enumerate(images[subjects == subject], 1):
            path = f"images/{name}/{shot:02d}.png"
            stream = io.BytesIO()
            Image.fromarray(image).save(stream, "PNG")
            files[path] = stream.getvalue()
            lines.append(f"{path},{name},{split}\n")
    files["manifest.csv"] = "".join(lines).encode()
    for path, content in files.items():
        if not (root / path).exists():
            (root / path).write(content)
    return root / "manifest.csv"


def _load(data_home: str | os.PathLike[str] | None) -> tuple[Array, Array]:
    """The images as uint8 (400, 64, 64), and the subject number of each."""
    from sklearn.datasets import fetch_olivetti_faces

    log.info("Loading the Olivetti faces; scikit-learn downloads them the first time.")
    try:
        # The loader prints, and warns of each retry.
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            faces = fetch_olivetti_faces(data_home=data_home)
    except Exception as error:  # A broken download or cache fails in many ways.
        cache = data_home or os.environ.get("SCIKIT_LEARN_DATA", "~/scikit_learn_data")
        raise DistlbpError(
            f"scikit-learn could not download or read the Olivetti faces: {error!r}. Check the "
            f"internet connection, or copy olivetti_py3.pkz into {cache} from a machine that has "
            "it. `distlbp demo` needs no download."
        ) from error
    return np.rint(faces.images * 255).astype(np.uint8), faces.target
