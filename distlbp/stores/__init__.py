"""Zarr stores with fingerprints, checksums and a record of finished chunks."""
