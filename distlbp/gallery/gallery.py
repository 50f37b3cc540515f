"""The public `Gallery` class, which checks arguments and calls the package's other modules."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DamagedStoreError, DistlbpError, check_type
from distlbp.formats.columns import LANDMARKS
from distlbp.gallery import changes
from distlbp.gallery.check import check_gallery
from distlbp.gallery.duplicates import lowest_duplicate_score, pairs_from, search_all_entries
from distlbp.gallery.encoding import GalleryInput, GallerySource, Metadata, Subjects, vector_names
from distlbp.gallery.hits import Duplicate, Search, probes_of
from distlbp.gallery.index import Index, Selection
from distlbp.gallery.stand_ins import Sample
from distlbp.gallery.state import State, has_gallery, with_restore_advice
from distlbp.gallery.threshold import Calibrator, id_pairs
from distlbp.gallery.vectors import gallery_rows, given_vectors
from distlbp.images.in_memory import is_in_memory
from distlbp.images.quality_range import Columns
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import report
from distlbp.stages.arguments import PhotoOptions, check_types
from distlbp.stages.model import Model
from distlbp.stores.coordinates import joined, with_integers
from distlbp.stores.samples import PathOrDataset

Result = TypeVar("Result")
MOST_TOP = 10_000
_USUAL_FPIR = 0.01
#: How many seconds a writer waits for another, unless told otherwise.
_TIMEOUT = 60.0
#: How often a reader starts again when a writer deletes the shards that it is reading.
_ATTEMPTS = 10
#: From its second attempt, a reader copies this much of the gallery into memory first.
_COPIED_BYTES = 2**26


class Gallery:
    """Enrolled faces at a path or URL. The first `enroll` creates the gallery.

    Shards stay in the workers' memory between searches, until they are rewritten or `close`.
    A source is a folder, a manifest, a table of paths, or one photo; faces or features, as a store
    or as an earlier stage returned them; or in memory, one or several vectors, arrays of pixels,
    encoded images as bytes, PIL images or paths.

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
    >>> with Gallery(tmp_path / "vectors.zarr") as gallery:
    ...     done = gallery.enroll(np.eye(2, 8), subject=["Ann", "Bob"], metadata={"site": "ams"})
    ...     gallery.search(np.eye(8)[1], among="site == 'ams'", threshold=0.5).probes[0].identity
    'Bob'
    """

    def __init__(self, path: PathLike) -> None:
        check_types(path=path)
        self.location = Location.of(path)
        self._last_state: State | None = None
        self._memory: tuple[Index, Calibrator] | None = None
        #: Searches of several threads take turns, and each uses every core.
        self._searching = threading.Lock()
        _galleries.add(self)

    def __repr__(self) -> str:
        return f"Gallery({self.location.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def enroll(
        self,
        source: GallerySource,
        *,
        model: PathOrDataset | None = None,
        subject: Subjects | None = None,
        metadata: Metadata | None = None,
        pattern: str | None = None,
        where: str | None = None,
        detect: bool = False,
        detector: PathLike | None = None,
        assume_aligned: bool = False,
        skip_unreadable: bool = False,
        timeout: float = _TIMEOUT,
    ) -> dict[str, Any]:
        """Add every image that its subject does not have yet: all of them, or on a failure none.

        An image that it has is replaced if its features differ, as with corrected landmarks.
        If only its metadata differs, that is updated; columns that the source lacks are kept.

        Parameters
        ----------
        model : the model that a new gallery is to carry; embeddings need none
        subject : who is in the images, for a source that does not say: one name, or one for each
        metadata : further columns, as a manifest has them: a table with a row for each image, or a
            mapping from names to one value for each or for all
        pattern, where : a folder's layout, and a rule that selects the images
        detect, detector, assume_aligned : as for `verify`
        skip_unreadable : go on without images that cannot be read, or that show rival faces
        timeout : the most seconds to wait for another writer

        Returns
        -------
        The numbers `added`, `replaced`, `updated`, `already_enrolled` and `images` (the gallery's
        size), and the path and reason of each image that was `skipped` or is `poor`.
        """
        _check_source("source", source)
        _check_labels(subject, metadata)
        check_types(pattern=pattern, where=where, skip_unreadable=skip_unreadable)
        _check_timeout(timeout)
        options = PhotoOptions(detect, detector, assume_aligned)
        if model is not None:
            check_types(model=model)
        given = None if model is None else Model.open(model)
        with with_restore_advice(self.location):
            state = self._state() if has_gallery(self.location) else None
            encoder = given or (state.model if state is not None else None)
            is_labelled = subject is None and metadata is None
            opened = GalleryInput.open(
                source,
                state,
                encoder,
                options,
                skip_unreadable,
                pattern=pattern,
                labelled=is_labelled,
            )
            opened = opened.with_labels(subject, metadata).where(where)
            opened = opened.with_subject(subject if isinstance(subject, str) else None)
            return changes.enroll(
                self.location, state, opened, given, options, skip_unreadable, timeout
            )

    def remove(
        self,
        subjects: str | Iterable[str] = (),
        *,
        paths: PathLike | Iterable[PathLike] = (),
        missing_ok: bool = False,
        timeout: float = _TIMEOUT,
    ) -> int:
        """Erase subjects or single images from storage and from the workers, and count the images.

        Parameters
        ----------
        subjects : whose images to erase: all of them, or with `paths` only those
        paths : images, each by its `path`, its `location` or its `digest` in `entries`
        missing_ok : pass over names and paths that are not enrolled, which otherwise stop it all
        timeout : the most seconds to wait for another writer
        """
        names = _listed("subjects", subjects, str, "a name or a list of names, as text")
        places = _listed("paths", paths, str | os.PathLike | Location, "a path or a list of paths")
        check_type("missing_ok", missing_ok, bool | np.bool_, "True or False")
        _check_timeout(timeout)
        try:
            with with_restore_advice(self.location):
                texts = [str(place) for place in places]
                return changes.remove(self.location, names, texts, missing_ok, timeout)
        finally:
            for gallery in list(_galleries):
                if gallery.location == self.location:
                    gallery._forget_removed()

    def search(
        self,
        source: GallerySource,
        *,
        top: int = 5,
        fpir: float | None = None,
        threshold: float | None = None,
        strangers: GallerySource | None = None,
        among: str | None = None,
        all_faces: bool = False,
        metadata: Metadata | None = None,
        pattern: str | None = None,
        where: str | None = None,
        detect: bool = False,
        detector: PathLike | None = None,
        assume_aligned: bool = False,
        skip_unreadable: bool = False,
    ) -> Search:
        """Rank the subjects for each image by their best score, and name the first if it is close.

        Every entry counts, so an image that is enrolled finds itself. A face that is poorer than
        those of the calibration gets its hits, no identity, and the `reason`. The other parameters
        are those of `enroll`.

        Parameters
        ----------
        top : how many subjects to list
        fpir : the share of people who are not enrolled that may get an identity; by default 0.01
        threshold : the least score that gives an identity, instead of a calibration
        strangers : images of such people to calibrate on; by default enrolled images stand in
        among : a rule on the entries' metadata. Only those that satisfy it are searched.
        all_faces : make a probe of each face that is detected in a photo, not only the main one
        """
        _check_source("source", source)
        _check_labels(None, metadata)
        check_types(top=top, all_faces=all_faces, skip_unreadable=skip_unreadable)
        check_types(pattern=pattern, where=where)
        _check_rule(among)
        options = PhotoOptions(detect, detector, assume_aligned)
        if not 1 <= top <= MOST_TOP:
            raise DistlbpError(f"`top` is a number of subjects from 1 to {MOST_TOP:,}; got {top}.")
        rate = _checked_fpir(fpir, threshold, strangers)

        with with_restore_advice(self.location):
            first = self._state()
            model = first.model
        vectors = None
        if metadata is None and pattern is None and where is None and not all_faces:
            # A table for them would take as long as the search itself.
            vectors = given_vectors(source, first, model)
        probes = None
        if vectors is None or not len(vectors):
            probes = GalleryInput.open(
                source, first, model, options, skip_unreadable, pattern=pattern
            )
            probes = probes.with_labels(None, metadata).where(where)
        others = None
        if strangers is not None:
            others = GalleryInput.open(strangers, first, model, options, skip_unreadable).where(
                None
            )

        def search_version(index: Index, calibrator: Calibrator, selection: Selection) -> Search:
            state = index.state
            size = selection.ranker.batch_size(top)
            if probes is None:
                assert vectors is not None
                rows = gallery_rows(vectors, state, index.comparator) if state.shards else vectors
                batches = _vector_batches(rows, size)
            else:
                faces = probes.for_gallery(state, state.model, options)
                faces = faces.every_face() if all_faces else faces
                batches = faces.in_batches("search", size, skip_unreadable)
            # First, since it reads from shards that a writer may delete during a long search.
            if rate is None:
                assert threshold is not None
                operating = calibrator.at_threshold(selection, float(threshold))
            elif others is None:
                operating = calibrator.on_enrolled(selection, rate)
            else:
                unknown = others.for_gallery(state, state.model, options)
                operating = calibrator.on_strangers(selection, rate, unknown, skip_unreadable)
            found = []
            for columns, features in batches:
                ranked = selection.ranker.rank(features, top)
                found += probes_of(columns, ranked, operating.threshold, operating.quality)
            note = operating.note
            if among is not None and not len(selection):
                note = f"No entry satisfies {among}."
            return Search(
                found,
                operating.threshold,
                note,
                operating.duplicates,
                fpir=rate,
                method=state.method,
                model=state.identity,
                version=state.version,
            )

        return self._search(search_version, among)

    def duplicates(
        self, *, threshold: float | None = None, among: str | None = None
    ) -> list[Duplicate]:
        """The pairs of subjects who are probably one person, highest score first.

        Every entry is searched for among the others.

        Parameters
        ----------
        threshold : list the pairs that reach this score; by default those that stand out
        among : a rule that selects the entries
        """
        _check_threshold(threshold)
        _check_rule(among)

        def find(_: Index, calibrator: Calibrator, selection: Selection) -> list[Duplicate]:
            ranker = selection.ranker
            if not ranker.parts:
                return []
            pairs = search_all_entries(ranker, threshold)
            lowest = threshold
            if lowest is None:
                genuine = calibrator.genuine_scores(Sample.of(ranker.parts), ranker.comparator)
                lowest = lowest_duplicate_score(pairs, genuine)
            if lowest is None:
                best = f" The highest score is {pairs['score'].max():.7g}." if len(pairs) else ""
                raise DistlbpError(
                    "There are too few subjects to tell which scores stand out. Pass `threshold`, "
                    f"the least score of the pairs to list.{best}"
                )
            return calibrator.named(id_pairs(pairs_from(pairs, lowest)))

        return self._search(find, among)

    def check(self) -> dict[str, int]:
        """Read everything, and verify every checksum. Raises an error that names any damage.

        Returns the numbers of `images` and `shards`.
        """
        return self._read(check_gallery)

    def info(self) -> dict[str, Any]:
        """The method, and how much the gallery holds."""

        def describe(state: State) -> dict[str, Any]:
            keys = state.keys()
            return {
                "method": state.method,
                "model": state.identity,
                "version": state.version,
                "alignment": state.model and state.model.alignment,
                "subjects": len(np.unique(keys["subject"])),
                "images": len(state),
                "images_known_from_training": int(keys["is_seen"].sum()),
                "shards": len(state.shards),
                "feature_bytes": sum(shard.nbytes for shard in state.shards),
            }

        return self._read(describe)

    def entries(self) -> pd.DataFrame:
        """Every enrolled image's path, subject and metadata. It is a source for another gallery."""

        def read(state: State) -> pd.DataFrame:
            empty = pd.DataFrame({"path": [], "subject": []}, dtype=str)
            table = joined([shard.table() for shard in state.shards] or [empty])
            for name in table.columns.difference(list(LANDMARKS)):
                table[name] = with_integers(table[name])
            return table.sort_values(["subject", "path"], ignore_index=True)

        return self._read(read)

    def close(self) -> None:
        """Free the workers' memory. The next search fills it again."""
        memory = self._memory
        self._memory = None
        self._last_state = None
        if memory is not None:
            memory[0].close()

    def _state(self) -> State:
        """The gallery's current version, with its model if an earlier call has opened that."""
        known = self._last_state
        state = State.read(self.location, known)
        if known is not None and state is not known:
            state.inherit_model(known)
        self._last_state = state
        return state

    def _follow(self, state: State) -> tuple[Index, Calibrator]:
        """Bring what is kept in memory to this version."""
        memory = self._memory
        if memory is None or not memory[0].can_follow(state):
            if memory is not None:
                memory[0].close()
            memory = (Index(state), Calibrator(state))
            self._memory = memory
        index, calibrator = memory
        index.follow(state)
        calibrator.follow(index.state)
        return memory

    def _forget_removed(self) -> None:
        """Drop the shards that are gone from memory. A search under way does so as it ends."""
        if self._memory is None or not self._searching.acquire(blocking=False):
            return
        try:
            self._follow(self._state())
        except DistlbpError:
            self.close()
        finally:
            self._searching.release()

    def _search(
        self, search: Callable[[Index, Calibrator, Selection], Result], among: str | None
    ) -> Result:
        """Call `search` with the entries that a rule selects from one version of the gallery."""

        def search_version(state: State) -> Result:
            index, calibrator = self._follow(state)
            model = index.state.model
            if model:
                _ = model.method  # Refuse at once if a plug-in is missing.
            return search(index, calibrator, index.select(among))

        try:
            with self._searching:
                return self._read(search_version)
        finally:
            self._forget_removed()

    def _read(self, read: Callable[[State], Result]) -> Result:
        """Call `read` with one version of the gallery.

        If a writer takes it away meanwhile, read the next, with its short-lived shards in memory.
        """
        with with_restore_advice(self.location):
            for attempt in range(_ATTEMPTS):
                state = self._state()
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


def _vector_batches(rows: Array, size: int) -> Iterator[tuple[Columns, Array]]:
    """As `GalleryInput.in_batches`, for rows of the gallery's form."""
    for start in range(0, len(rows), size):
        report("search", start, len(rows))
        batch = rows[start : start + size]
        yield {"path": vector_names(start, start + len(batch)), "failure": [""] * len(batch)}, batch
    report("search", len(rows), len(rows))


def _check_source(name: str, source: object) -> None:
    if not is_in_memory(source):
        kinds = (str, os.PathLike, Location, pd.DataFrame, xr.Dataset, xr.DataArray)
        described = "a path, a table of paths, faces or features, or vectors or images in memory"
        check_type(name, source, kinds, described)


def _check_labels(subject: object, metadata: object) -> None:
    kinds = (str, list, tuple, range, np.ndarray, pd.Series, pd.Index, type(None))
    check_type("subject", subject, kinds, "a name as text, or a list with one for each image")
    check_type("metadata", metadata, (pd.DataFrame, Mapping, type(None)), "a table or a mapping")


def _check_rule(among: object) -> None:
    check_type("among", among, str | None, "a rule, as text, such as \"site == 'ams'\"")


def _check_timeout(timeout: float) -> None:
    check_type("timeout", timeout, Real, "a number of seconds")
    if not timeout >= 0:
        raise DistlbpError(f"`timeout` is a number of seconds, 0 or more; got {timeout}.")


def _check_threshold(threshold: float | None) -> None:
    check_type("threshold", threshold, Real | None, "a score")
    if threshold is not None and not math.isfinite(threshold):
        raise DistlbpError(f"`threshold` is a finite score; got {threshold}.")


def _checked_fpir(fpir: float | None, threshold: float | None, strangers: object) -> float | None:
    """The rate to calibrate to, or None if a threshold is given."""
    _check_threshold(threshold)
    if threshold is not None:
        if fpir is not None or strangers is not None:
            raise DistlbpError(
                "`threshold` replaces the calibration, so leave out `fpir` and `strangers`."
            )
        return None
    if strangers is not None:
        _check_source("strangers", strangers)
    if fpir is None:
        return _USUAL_FPIR
    check_types(fpir=fpir)
    if not 1e-9 <= fpir < 1:
        raise DistlbpError(f"`fpir` is a fraction between 0 and 1, such as 0.01; got {fpir}.")
    return float(fpir)


def _listed(name: str, given: Any, kind: Any, description: str) -> list[Any]:
    """An argument that is one value of this kind, or several, as a list."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    values = list(given) if is_list else [given]
    for value in values:
        check_type(name, value, kind, description)
    return values
