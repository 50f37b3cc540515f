import re
import shutil

import fsspec
import numpy as np
import pandas as pd
import pytest
from fake_distributions import build_cas_peal, build_feret, build_frgc

from distlbp.errors import DistlbpError
from distlbp.formats.bee import GENUINE, IGNORED, BeeMatrix
from distlbp.formats.cas_peal import read_cas_peal
from distlbp.formats.columns import EYES
from distlbp.formats.distribution import read_eye_file
from distlbp.formats.feret import read_feret
from distlbp.formats.frgc import read_frgc
from distlbp.formats.rules import Rule
from distlbp.formats.signature_sets import read_signature_set
from distlbp.locations import Location

ALL = slice(None)
METADATA = "BEE_DIST/FRGC2.0/metadata/FRGC_2.0_Metadata.xml"


def check_table(distribution, root, eyes):
    table = distribution.table
    assert isinstance(table.index, pd.RangeIndex)
    assert not table.isna().any(axis=None)
    assert table[list(EYES)].to_numpy().tolist() == [eyes[path] for path in table["path"]]
    assert table["location"].tolist() == [f"{root}/{path}" for path in table["path"]]
    assert set(table["split"][distribution.train]) == {"train"}


def probe_counts(distribution):
    query, target = (distribution.table.iloc[r] for r in (distribution.query, distribution.target))
    return {
        name: int(Rule.parse(rule).bind(query, target).tile(ALL, slice(0, 1)).sum())
        for name, rule in distribution.masks.items()
    }


def check_masks_fit_subjects(distribution):
    query, target = (distribution.table.iloc[r] for r in (distribution.query, distribution.target))
    if "template" in query:
        query, target = query.drop_duplicates("template"), target.drop_duplicates("template")
    same = Rule.parse("query.subject == target.subject").bind(query, target).tile(ALL, ALL)
    assert list(distribution.masks) == ["I", "II", "III"]
    for path in distribution.masks.values():
        mask = BeeMatrix.open(path).read(ALL, ALL)
        assert (mask == GENUINE).any()
        assert np.array_equal(mask == GENUINE, same & (mask != IGNORED))


@pytest.fixture(scope="module")
def frgc(tmp_path_factory):
    root = tmp_path_factory.mktemp("frgc")
    return root, build_frgc(root)


@pytest.fixture
def frgc_copy(frgc, tmp_path):
    return shutil.copytree(frgc[0], tmp_path / "copy")


@pytest.mark.parametrize(("experiment", "queries"), [(1, 96), (2, 96), (4, 48)])
def test_frgc_rows_match_its_masks(frgc, experiment, queries):
    found = read_frgc(frgc[0], experiment)
    check_table(found, *frgc)
    check_masks_fit_subjects(found)
    assert (len(found.train), len(found.query), len(found.target)) == (36, queries, 96)
    assert ("template" in found.table) == (experiment == 2)
    assert np.array_equal(found.query, found.target) == (experiment != 4)
    assert found.overlap_is_defined
    assert "3 subjects and 0 images" in found.notes[0]


def test_frgc_in_its_other_layout_behind_a_url(frgc_copy):
    (frgc_copy / "BEE_DIST/linux/FRGC").mkdir(parents=True)
    shutil.move(frgc_copy / "BEE_DIST/FRGC2.0", frgc_copy / "BEE_DIST/linux/FRGC")
    fsspec.filesystem("memory").put(str(frgc_copy), "/frgc-test", recursive=True)
    found = read_frgc("memory://frgc-test", 4)
    check_masks_fit_subjects(found)
    assert all(Location.of(url).exists() for url in found.table["location"])


def remove_eyes(root, recording):
    file = root / METADATA
    file.write_text(re.sub(f'("{recording}"[^>]*>).*(</Recording>)', r"\1\2", file.read_text()))


def test_only_a_training_image_may_lack_eyes(frgc_copy):
    whole = read_frgc(frgc_copy, 1)
    trained, tested = whole.table.iloc[whole.train[0]], whole.table.iloc[whole.target[5]]
    remove_eyes(frgc_copy, trained["recording"])
    found = read_frgc(frgc_copy, 1)
    assert (len(found.train), len(found.target)) == (35, 96)
    assert trained["path"] in found.notes[0]
    remove_eyes(frgc_copy, tested["recording"])
    with pytest.raises(DistlbpError, match=f"no eyes for {tested['path']}"):
        read_frgc(frgc_copy, 1)


def test_frgc_refuses_a_mask_of_another_experiment(frgc_copy):
    base = frgc_copy / "BEE_DIST/FRGC2.0"
    shutil.copy(base / "Experiment2/output/maskII.mtx", base / "Experiment1/output")
    with pytest.raises(DistlbpError, match=r"24 × 24.*96 queries"):
        read_frgc(frgc_copy, 1)


@pytest.mark.parametrize("read", [lambda root: read_frgc(root, 1), read_feret, read_cas_peal])
def test_a_wrong_root_is_named(read, tmp_path):
    for root in (tmp_path, tmp_path / "absent"):
        with pytest.raises(DistlbpError, match=re.escape(str(root))):
            read(root)


def test_feret(tmp_path):
    eyes = build_feret(tmp_path)
    found = read_feret(tmp_path)
    check_table(found, tmp_path, eyes)
    assert (len(found.train), len(found.query), len(found.target)) == (6, 20, 12)
    assert probe_counts(found) == {"fb": 12, "fc": 3, "dup1": 5, "dup2": 2}
    assert "3 subjects and 6 images" in found.notes[-1]


def test_feret_without_a_training_list_never_probes_a_trained_subject(tmp_path):
    eyes = build_feret(tmp_path, training_list=False)
    found = read_feret(tmp_path)
    check_table(found, tmp_path, eyes)
    subjects = found.table["subject"]
    assert subjects[found.train].value_counts().tolist() == [2, 2]
    assert not set(subjects[found.train]) & set(subjects[found.query])
    assert probe_counts(found) == {"fb-unseen": 10, "fc": 3, "dup1": 5, "dup2": 2}
    assert len(found.target) == 12
    assert "no training list" in found.notes[0]


def test_feret_keeps_a_missing_image_and_refuses_rival_copies(tmp_path):
    build_feret(tmp_path)
    (tmp_path / "data/90002fa010_930831.tif").unlink()
    assert "90002fa010_930831.tif" in read_feret(tmp_path).table["path"].tolist()
    (tmp_path / "90003fa010_930831.tif").write_bytes(b"a crop")
    with pytest.raises(DistlbpError, match="different files for one image"):
        read_feret(tmp_path)


def test_cas_peal(tmp_path):
    eyes = build_cas_peal(tmp_path)
    found = read_cas_peal(tmp_path)
    check_table(found, tmp_path, eyes)
    assert (len(found.train), len(found.query), len(found.target)) == (16, 36, 8)
    assert probe_counts(found) == {
        **dict.fromkeys(["accessory", "background", "expression"], 8),
        **dict.fromkeys(["aging", "distance", "lighting"], 4),
    }
    first = found.table.iloc[found.target[:2]][["subject", "sex", "age_class"]]
    assert first.to_numpy().tolist() == [["009001", "F", "Y"], ["009002", "M", "Y"]]


def test_a_bad_eye_line_is_named(tmp_path):
    build_cas_peal(tmp_path)
    (tmp_path / "FRONTAL/Aging/FaceFP_2.txt").write_text("\nname 1 2 3\n")
    with pytest.raises(DistlbpError, match=r"Aging/FaceFP_2.txt, line 2"):
        read_cas_peal(tmp_path)


def test_real_feret_eyes(shared):
    eyes = read_eye_file(Location.of(shared / "format-samples/pyvision/coords.3368"))
    assert (len(eyes), len({name[:5] for name in eyes})) == (3368, 1204)
    assert all(points[0] < points[2] for points in eyes.values())


def test_real_feret_lists(shared, tmp_path):
    samples = shared / "format-samples"
    build_feret(tmp_path, samples=samples, training_list=False)
    shutil.copy(samples / "pyvision/coords.3368", tmp_path)
    spare = read_feret(tmp_path)
    assert (len(spare.train), probe_counts(spare)["fb-unseen"]) == (506, 942)

    shutil.copy(tmp_path / "fc.xml", tmp_path / "training.xml")
    found = read_feret(tmp_path)
    assert probe_counts(found) == {"fb": 1195, "fc": 194, "dup1": 722, "dup2": 234}
    gallery, official = found.table.iloc[found.target], read_signature_set(tmp_path / "fa.xml")
    assert gallery["path"].tolist() == ("data/" + official["path"]).tolist()
    assert gallery["subject"].astype(int).tolist() == official["subject"].astype(int).tolist()


@pytest.mark.slow
def test_real_frgc_templates(shared, tmp_path):
    eyes = build_frgc(tmp_path, samples=shared / "format-samples", experiments=[2])
    found = read_frgc(tmp_path, 2)
    check_table(found, tmp_path, eyes)
    check_masks_fit_subjects(found)
    assert found.table["template"][found.target].value_counts().tolist() == [4] * 4007
