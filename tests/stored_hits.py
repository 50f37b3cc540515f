"""Compares a search with the JSON that a release printed for it."""

import json


def assert_same_hits(found, path):
    expected = [
        (probe["path"], probe["identity"], [tuple(hit.values()) for hit in probe["hits"]])
        for probe in json.loads(path.read_text())
    ]
    assert [probe[:3] for probe in found.probes] == expected
