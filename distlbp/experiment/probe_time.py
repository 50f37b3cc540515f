"""The CBP paper's other figure: how long one probe takes."""

import time

import numpy as np

from distlbp.faces import FaceBlock
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.model import Model
from distlbp.stores.faces import landmarks_in_box
from distlbp.stores.features import Features
from distlbp.stores.samples import Samples

_PROBES = 16
_GALLERY_BYTES = 2**26


def seconds_per_probe(model: Model, probes: Samples, gallery: Features) -> float:
    """Median processor time to encode one aligned face and search a gallery held in memory.

    Of a very large gallery a part is searched, and the time scaled up.
    """
    fitting = _GALLERY_BYTES // gallery.samples.array.layout.row_bytes
    held = gallery.samples.take(np.arange(min(len(gallery.samples), fitting)))
    few = probes.take(np.arange(min(len(probes), _PROBES)))
    ((encoding, searching),) = map_tasks(f"time {model.method.name}", _time, [few], model, held)
    return float(encoding + searching * len(gallery.samples) / len(held))


def _time(probes: Samples, model: Model, gallery: Samples) -> tuple[float, float]:
    comparator = model.comparator
    prepared = comparator.prepare(gallery.array.take(gallery.rows))
    times = []
    for image, landmarks in zip(
        probes.array.take(probes.rows), landmarks_in_box(probes), strict=True
    ):
        start = time.thread_time()
        features = model.encode(FaceBlock(image[None], landmarks[None]))
        encoded = time.thread_time()
        comparator.compare(features, prepared).argmax()
        times.append((encoded - start, time.thread_time() - encoded))
    encoding, searching = np.median(times, axis=0)
    return encoding, searching
