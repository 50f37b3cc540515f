"""The public `Gallery` class, which checks arguments and calls the package's other modules."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from distlbp.errors import DamagedStoreError, DistlbpError, some_of
from distlbp.formats.columns import LANDMARKS
from distlbp.gallery import changes
from distlbp.gallery.changes import plain_subject
from distlbp.gallery.encoding import GalleryInput
from distlbp.gallery.hits import Search, probes_of
from distlbp.gallery.ranking import Ranker
from distlbp.gallery.state import State, with_restore_advice
from distlbp.gallery.threshold import StrangerScores, stranger_scores
from distlbp.images.pictures import Source
from distlbp.locations import Location, PathLike
from distlbp.stages.arguments import PhotoOptions, check_types
from distlbp.stages.model import Model
from distlbp.stores.coordinates import joined, with_integers
from distlbp.stores.samples import PathOrDataset

Result = TypeVar("Result")
MOST_TOP = 10_000
#: How often a reader starts again when a writer deletes the shards that it is reading.
_ATTEMPTS = 10
#: From its second attempt, a reader copies this much of the gallery into memory first.
_COPIED_BYTES = 2**26


class Gallery:
    """Enrolled faces at a path or URL. The first `enroll` creates the gallery.

    Shards stay in the workers' memory between searches, until the gallery changes or `close`.
    A source is a folder, a manifest, a table of paths, one photo, or faces or features: a store,
    or the Dataset that an earlier stage returned, lazy or stored.

    Examples
    --------
    >>> photos = distlbp.write_drawn_faces(tmp_path / "photos", subjects=2, images=2)
    >>> faces = distlbp.ingest(photos, tmp_path / "faces.zarr")
    >>> model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2")
    >>> with Gallery(tmp_path / "gallery.zarr") as gallery:
    ...     gallery.enroll(faces, model=model)["added"]
    ...     gallery.search(photos).probes[0].hits[0].path == faces["path"].values[0]
    4
    True
    """

    def __init__(self, path: PathLike) -> None:
        check_types(path=path)
        self.location = Location.of(path)
        self._ranker: Ranker | None = None
        self._stranger_scores: dict[str, StrangerScores] = {}
        _galleries.add(self)

    def __repr__(self) -> str:
        return f"Gallery({self.location.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def enroll(
        self,
        source: Source,
        *,
        model: PathOrDataset | None = None,
        subject: str | None = None,
        pattern: str | None = None,
        where: str | None = None,
        detect: bool = False,
        detector: PathLike | None = None,
        assume_aligned: bool = False,
        skip_unreadable: bool = False,
    ) -> dict[str, Any]:
        """Add every image that its subject does not have yet: all of them, or on a failure none.

        An image that it has is replaced if its features differ, as with corrected landmarks.
        If only its metadata differs, that is updated; columns that the source lacks are kept.

        Parameters
        ----------
        model : the model that a new gallery is to carry; imported embeddings need none
        subject : who is in the images, for a source that does not say
        pattern, where : a folder's layout, and a rule that selects the images
        detect, detector, assume_aligned : as for `verify`
        skip_unreadable : go on without images that cannot be read, or that show rival faces

        Returns
        -------
        The numbers `added`, `replaced`, `updated`, `already_enrolled` and `images` (the gallery's
        size), and the path and reason of each image that was `skipped`.
        """
        check_types(source=source, subject=subject, pattern=pattern, where=where)
        options = PhotoOptions(detect, detector, assume_aligned)
        check_types(skip_unreadable=skip_unreadable)
        if model is not None:
            check_types(model=model)
        opened = GalleryInput.open(
            source, options, skip_unreadable, pattern=pattern, where=where, labelled=subject is None
        )
        opened = _with_subject(opened, subject)
        given = None if model is None else Model.open(model)
        with with_restore_advice(self.location):
            return changes.enroll(self.location, opened, given, options, skip_unreadable)

    def remove(self, subjects: str | Iterable[str]) -> int:
        """Erase subjects from storage and from the workers, and count their images."""
        is_list = isinstance(subjects, Iterable) and not isinstance(subjects, str | bytes)
        names: list[Any] = list(subjects) if is_list else [subjects]
        for name in names:
            if not isinstance(name, str):
                raise DistlbpError(
                    f"`subjects` is a name or a list of names, as text; got {type(name).__name__}."
                )
        try:
            with with_restore_advice(self.location):
                return changes.remove(self.location, names)
        finally:
            for gallery in list(_galleries):
                if gallery.location == self.location:
                    gallery.close()

    def search(
        self,
        source: Source,
        *,
        top: int = 5,
        fpir: float = 0.01,
        strangers: Source | None = None,
        all_faces: bool = False,
        pattern: str | None = None,
        where: str | None = None,
        detect: bool = False,
        detector: PathLike | None = None,
        assume_aligned: bool = False,
        skip_unreadable: bool = False,
    ) -> Search:
        """Rank the subjects for each image by their best score, and name the first if it is close.

        Every entry counts, so an image that is enrolled finds itself. The other parameters are
        those of `enroll`.

        Parameters
        ----------
        top : how many subjects to list
        fpir : the share of people who are not enrolled that may get an identity
        strangers : images of such people to calibrate on; by default enrolled images stand in
        all_faces : make a probe of each face that is detected in a photo, not only the main one
        """
        check_types(source=source, top=top, fpir=fpir, strangers=strangers, all_faces=all_faces)
        check_types(pattern=pattern, where=where, skip_unreadable=skip_unreadable)
        options = PhotoOptions(detect, detector, assume_aligned)
        if not 1 <= top <= MOST_TOP:
            raise DistlbpError(f"`top` is a number of subjects from 1 to {MOST_TOP:,}; got {top}.")
        if not 1e-9 <= fpir < 1:
            raise DistlbpError(f"`fpir` is a fraction between 0 and 1, such as 0.01; got {fpir}.")
        probes = GalleryInput.open(source, options, skip_unreadable, pattern=pattern, where=where)
        others = None
        if strangers is not None:
            others = GalleryInput.open(strangers, options, skip_unreadable)

        def search_version(state: State) -> Search:
            ranker = self._ranker_for(state)
            state = ranker.state  # It has opened the model already.
            faces = probes.for_gallery(state, state.model, options)
            unknown = None if others is None else others.for_gallery(state, state.model, options)
            # First, since it reads from shards that a writer may delete during a long search.
            scores = stranger_scores(ranker, self._stranger_scores, unknown, skip_unreadable)
            threshold, note = scores.threshold(fpir)
            if all_faces:
                faces = faces.every_face()
            found = []
            batches = faces.in_batches("search", ranker.batch_size(top), skip_unreadable)
            for table, features in batches:
                found += probes_of(table, ranker.rank(features, top), threshold)
            if not state.is_current():  # The workers may hold somebody who has been removed.
                self.close()
            return Search(found, threshold, note, scores.duplicates)

        return self._read(search_version)

    def info(self) -> dict[str, Any]:
        """The method, and how much the gallery holds."""

        def describe(state: State) -> dict[str, Any]:
            keys = state.keys()
            return {
                "method": state.method,
                "model": state.identity,
                "alignment": state.model and state.model.alignment,
                "subjects": len(np.unique(keys["subject"])),
                "images": len(state),
                "images_known_from_training": int(keys["is_seen"].sum()),
                "shards": len(state.shards),
                "feature_bytes": sum(shard.nbytes for shard in state.shards),
            }

        return self._read(describe)

    def entries(self) -> pd.DataFrame:
        """Every enrolled image's path, subject and metadata."""

        def read(state: State) -> pd.DataFrame:
            empty = pd.DataFrame({"path": [], "subject": []}, dtype=str)
            table = joined([shard.table() for shard in state.shards] or [empty])
            for name in table.columns.difference(list(LANDMARKS)):
                table[name] = with_integers(table[name])
            return table.sort_values(["subject", "path"], ignore_index=True)

        return self._read(read)

    def close(self) -> None:
        """Free the workers' memory. The next search fills it again."""
        if self._ranker is not None:
            self._ranker.close()
        self._ranker = None
        self._stranger_scores = {}

    def _ranker_for(self, state: State) -> Ranker:
        """The ranker of the last search if the gallery has not changed since, or else a new one."""
        if self._ranker is None or not self._ranker.can_search(state):
            self.close()
            self._ranker = Ranker(state)
        return self._ranker

    def _read(self, read: Callable[[State], Result]) -> Result:
        """Call `read` with one version of the gallery.

        If a writer takes it away meanwhile, read the next, with its short-lived shards in memory.
        """
        with with_restore_advice(self.location):
            for attempt in range(_ATTEMPTS):
                state = State.read(self.location)
                try:
                    return read(state.with_shards_in_memory(_COPIED_BYTES) if attempt else state)
                except DamagedStoreError:
                    if state.is_current():
                        raise
        self.close()
        raise DistlbpError(
            f"Large shards of {self.location} were rewritten {_ATTEMPTS} times while it was being "
            "read. Try again once the removals or large enrolments have ended."
        )


#: Every `Gallery` of this process, so that a removal can clear them all from the workers.
_galleries: "weakref.WeakSet[Gallery]" = weakref.WeakSet()


def _with_subject(source: GalleryInput, subject: str | None) -> GalleryInput:
    """The source with a subject for every image: its own, or else this one."""
    table = source.table
    name = plain_subject(subject or "")
    if not name:
        unnamed = table["path"][table["subject"] == ""].tolist()
        if unnamed:
            raise DistlbpError(f"Enrolment needs a subject for {some_of(unnamed)}. Pass `subject`.")
        return source
    others = sorted(set(table["subject"]) - {"", name})
    if others:
        raise DistlbpError(
            f"`subject` names who is in unlabelled images, but these have the subjects "
            f"{some_of(others)}. To enrol some of them, use `where`."
        )
    return replace(source, table=table.assign(subject=name))
