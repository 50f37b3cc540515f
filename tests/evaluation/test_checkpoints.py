from dataclasses import replace

import dask
import numpy as np
import pytest
from evaluation.reference import draw_scores, same_subject, table, watched_tiles

from distlbp.evaluation import ArrayTiles, Checkpoints, ScoreMatrix, evaluate_matrix
from distlbp.formats import bee
from distlbp.locations import Location
from distlbp.stores.scratch import Scratch

FACES = table(np.repeat(np.arange(20), 3), session=np.tile(np.arange(3), 20))
PROBES = table(np.repeat(np.arange(30), 2), "probe", session=np.tile(np.arange(2), 30))
MASKS = {"later": "query.session > target.session", "none": "query.session > 9"}
OPTIONS = {"by": ["session"], "intervals": True, "cells_per_task": 400}


class Killed(Exception):
    pass


@pytest.fixture
def checkpoints(tmp_path, monkeypatch):
    """Each tile of 20 × 20 is a task that is worth saving, and tasks run one at a time."""
    monkeypatch.setitem(dask.config.config, "num_workers", 1)
    return Checkpoints(Scratch(Location.of(tmp_path / "saved")), "scores", seconds_worth_saving=0)


@pytest.fixture(params=["symmetric", "probes"])
def matrix(request, rng):
    symmetric = request.param == "symmetric"
    query = FACES if symmetric else PROBES
    tiles = ArrayTiles(draw_scores(rng, query, FACES, symmetric), (20, 20), symmetric)
    return ScoreMatrix(tiles, query, FACES, identification=not symmetric)


def evaluate(matrix, checkpoints=None, masks=MASKS, options=OPTIONS, life=np.inf, side=20):
    """The results and the number of tiles read. Reading fails after `life` tiles."""
    reads = []

    def read(index, block):
        if len(reads) >= life:
            raise Killed
        reads.append(index)
        return block

    tiles = watched_tiles(matrix.tiles.array, side, matrix.tiles.symmetric, read)
    found = evaluate_matrix(replace(matrix, tiles=tiles), masks, checkpoints=checkpoints, **options)
    return found.to_json(), len(reads)


def test_interrupted_again_and_again_it_reads_each_tile_once_in_each_pass(matrix, checkpoints):
    expected, reads = evaluate(matrix)
    for _ in range((reads - 1) // 4):
        with pytest.raises(Killed):
            evaluate(matrix, checkpoints, life=4)
    assert evaluate(matrix, checkpoints) == (expected, (reads - 1) % 4 + 1)
    assert evaluate(matrix, checkpoints) == (expected, 0)
    assert len(checkpoints.scratch.location.names()) == 2


def test_another_tiling_keeps_the_whole_passes(matrix, checkpoints):
    expected, reads = evaluate(matrix)
    with pytest.raises(Killed):
        evaluate(matrix, checkpoints, life=reads // 2 + 2)
    assert evaluate(matrix, checkpoints, side=60) == (expected, 1)


def test_damaged_and_overlapping_parts_are_counted_once(matrix, checkpoints):
    expected, _ = evaluate(matrix)
    folder = checkpoints.scratch.location
    with pytest.raises(Killed):
        evaluate(matrix, checkpoints, life=4)
    single = {name: (folder / name).read() for name in folder.names()}
    folder.remove()
    with pytest.raises(Killed):
        evaluate(matrix, checkpoints, options=OPTIONS | {"cells_per_task": 1200}, life=4)
    assert len(folder.names()) == 1
    for number, (name, data) in enumerate(single.items()):
        (folder / name).write(data[:-1] if number == 1 else data)
    assert evaluate(matrix, checkpoints)[0] == expected


@pytest.mark.parametrize("matrix", ["probes"], indirect=True)
def test_any_change_counts_afresh(matrix, checkpoints, tmp_path):
    def write_mask(rows):
        codes = np.where(same_subject(matrix.query, FACES), bee.GENUINE, bee.IMPOSTOR)
        codes[rows:] = bee.IGNORED
        bee.write_mask(tmp_path / "a.mask", [codes], codes.shape, query_list="q", target_list="t")

    def assert_afresh(*arguments):
        changed, place, *rest = arguments
        assert evaluate(changed, place, *rest) == evaluate(changed, None, *rest)

    evaluate(matrix, checkpoints)
    assert_afresh(matrix, replace(checkpoints, key="others"))
    assert_afresh(replace(matrix, target=FACES.assign(session=1)), checkpoints)
    assert_afresh(matrix, checkpoints, MASKS | {"later": "query.session < target.session"})
    assert_afresh(matrix, checkpoints, dict(reversed(MASKS.items())))
    assert_afresh(matrix, checkpoints, MASKS, OPTIONS | {"by": ["subject"]})
    for rows in 30, 40:
        write_mask(rows)
        assert_afresh(matrix, checkpoints, {"file": tmp_path / "a.mask"})
