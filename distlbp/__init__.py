"""Batch face recognition with local binary patterns, on Dask, Zarr and xarray.

Every function uses the current Dask client, or Dask's threads when there is none.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distlbp.errors import DamagedStoreError, DistlbpError

if TYPE_CHECKING:
    from distlbp import codes, comparators, methods, plots
    from distlbp.cluster import connect
    from distlbp.datasets.drawn import write_drawn_faces
    from distlbp.experiment.cleaning import clean
    from distlbp.experiment.run import run
    from distlbp.gallery import Gallery
    from distlbp.plugins import load_plugin
    from distlbp.report import write_report
    from distlbp.stages.audit import audit
    from distlbp.stages.embeddings import import_embeddings
    from distlbp.stages.encode import encode
    from distlbp.stages.evaluate import evaluate
    from distlbp.stages.export import export
    from distlbp.stages.ingest import ingest
    from distlbp.stages.match import match
    from distlbp.stages.train import train
    from distlbp.stages.verify import verify
    from distlbp.stores.store import open_dataset

# Imported on first use, so that `distlbp --help` need not load Dask and numba.
_MODULES = {
    "Gallery": "gallery",
    "audit": "stages.audit",
    "clean": "experiment.cleaning",
    "connect": "cluster",
    "encode": "stages.encode",
    "evaluate": "stages.evaluate",
    "export": "stages.export",
    "import_embeddings": "stages.embeddings",
    "ingest": "stages.ingest",
    "load_plugin": "plugins",
    "match": "stages.match",
    "open_dataset": "stores.store",
    "run": "experiment.run",
    "train": "stages.train",
    "verify": "stages.verify",
    "write_drawn_faces": "datasets.drawn",
    "write_report": "report",
}

__all__ = [
    "DamagedStoreError",
    "DistlbpError",
    "Gallery",
    "audit",
    "clean",
    "codes",
    "comparators",
    "connect",
    "encode",
    "evaluate",
    "export",
    "import_embeddings",
    "ingest",
    "load_plugin",
    "match",
    "methods",
    "open_dataset",
    "plots",
    "run",
    "train",
    "verify",
    "write_drawn_faces",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name in ("codes", "comparators", "methods", "plots"):
        return import_module(f"distlbp.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'distlbp' has no attribute {name!r}")
    return getattr(import_module(f"distlbp.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
