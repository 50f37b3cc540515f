"""Kernels give the same bits on any CPU, stay vectorised, and are never stale."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import distlbp
from distlbp.kernels.jit import kernel

VECTOR_KERNELS = """
import hashlib, json, numpy as np
from distlbp.kernels import chi_square, inner_product, patterns, stump_sum, window_stumps
rng = np.random.default_rng(0)
images = rng.integers(0, 256, (3, 50, 70), np.uint8)
counts = rng.integers(0, 9, (530, 192)).astype(np.uint16)
weights = rng.integers(-999, 999, 192)
results = [*patterns.mblbp_codes(images, [3, 21]), patterns.lbp_codes(images, 2)]
vectors = inner_product.integer_rows(counts - 4.0, 100, rng.integers(-99, 99, 530) / 7)
product = inner_product.InnerProduct(100)
for comparator, rows in (
    (stump_sum.StumpSum(counts[0] // 3, weights), counts),
    (chi_square.ChiSquare(rng.integers(1, 40, 192) / 7), counts),
    (window_stumps.WindowStumpSum(counts[0] % 3, weights + 2000, weights), counts),
    (product, vectors),
):
    results += [comparator.compare(rows[:count], comparator.prepare(rows)) for count in (9, 259)]
panels, terms = product.prepare(vectors)[0], np.array([np.ones(530), np.zeros(530)])
floors = np.square(vectors[:, :-2], dtype=float).sum(axis=1).astype(np.float32)
results.append(inner_product.ByteBounds(panels, terms).candidates(panels, terms, floors)[0])
"""
OTHER_KERNELS = """
from distlbp.kernels import filters, histograms, stump_search, warp
labels = histograms.relabel(images, np.arange(256) % 64)
running = stump_search.running_histograms(labels, 2, 20, 4)
results += [
    filters.gradient_histograms(images[:, :22, :22], 5),
    warp.warp(images, np.array([[1.7, 0.3, 1.1], [-0.3, 1.7, 2.2]]), (20, 30)),
    histograms.count_labels(labels, np.array([[1, 2, 30, 40, 5]])),
    stump_search.count_near(running, [[0, 2]], [[1, 9]]),
]
"""
#: For processors that this one cannot stand in for.
NO_RUNNING = "import numba.core.registry as r; r.CPUDispatcher.__call__ = lambda *_: True"
#: An instruction that each kernel has only if it works on vectors.
PACKED = {
    "patterns._mblbp_kernel": "psubw",
    "patterns._lbp_kernel": "pcmp[a-z]*d",
    "stump_sum._sum_directly": "psubw",
    "stump_sum._sum_sliced": "psubw",
    "chi_square._sum_terms": "divps",
    "window_stumps._vote_directly": "divps",
    "window_stumps._vote_by_tables": "paddusw",
    "inner_product._multiply": "(paddd|pdpwssd)",
    "inner_product._find_candidates": "(paddw|paddd|pdpbusd)",
}
DIGESTS = "print(json.dumps([hashlib.sha256(result.tobytes()).hexdigest() for result in results]))"
ASSEMBLY = f"""
for kernel in ({", ".join(PACKED)}):
    print(json.dumps("".join(k.inspect_asm(*k.signatures) for k in kernel.compiled.values())))
"""
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86 processors")


def printed(*parts, **environment):
    command = [sys.executable, "-c", "\n".join(parts)]
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    return [json.loads(line) for line in output.splitlines()]


def target(cache, name, features):
    return {"NUMBA_CACHE_DIR": str(cache), "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}


def check_vectorised(listings, register):
    for (name, instruction), listing in zip(PACKED.items(), listings, strict=True):
        assert re.search(rf"{instruction}\s.*%{register}", listing), name
        assert ("%zmm" in listing) == (register == "zmm"), name


@pytest.fixture(scope="module")
def native_digests():
    return printed(VECTOR_KERNELS, OTHER_KERNELS, DIGESTS)[0]


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize(
    ("name", "features", "register", "others"),
    [("haswell", "+avx2", "ymm", ""), ("generic", "", "xmm", OTHER_KERNELS)],
    ids=["avx2", "generic"],
)
def test_other_cpus_give_the_same_bits_from_vector_code(
    name, features, register, others, native_digests, tmp_path
):
    environment = target(tmp_path, name, features)
    digests, *listings = printed(VECTOR_KERNELS, others, DIGESTS, ASSEMBLY, **environment)
    assert digests == native_digests[: len(digests)]
    check_vectorised(listings, register)


@pytest.mark.slow
@on_x86
def test_avx_512_gets_its_own_vector_code(tmp_path):
    environment = target(tmp_path, "icelake-server", "+avx2,+avx512bw,+avx512vnni")
    listings = printed(NO_RUNNING, VECTOR_KERNELS, ASSEMBLY, **environment)
    check_vectorised(listings, "zmm")
    assert "vpdpbusd" in listings[-1]


@pytest.mark.slow
def test_the_cache_is_used_until_a_callee_in_another_file_changes(tmp_path):
    kernels = tmp_path / "distlbp" / "kernels"
    kernels.mkdir(parents=True)
    (kernels.parent / "__init__.py").touch()
    shutil.copy(Path(distlbp.__file__).parent / "kernels" / "jit.py", kernels)
    (kernels / "caller.py").write_text(
        "from distlbp.kernels.jit import kernel\nfrom distlbp.kernels.callee import value\n"
        "@kernel\ndef call(): return value()\n"
    )

    def call(value):
        (kernels / "callee.py").write_text(
            f"from distlbp.kernels.jit import inline\n@inline\ndef value(): return {value}\n"
        )
        script = (
            "import fcntl; fcntl.flock = fcntl.lockf = None\n"
            "from distlbp.kernels.caller import call\n"
            "print(call(), len(call.compiled[()].stats.cache_hits))"
        )
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-c", script]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert [call(1), call(1), call(2)] == [["1", "0"], ["1", "1"], ["2", "0"]]


def test_different_code_never_shares_a_cache_index(tmp_path, monkeypatch):
    def double(value):
        return 2 * value

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    doubled = kernel(double)
    assert [doubled(value) for value in (1, 0.25, 3)] == [2, 0.5, 6]
    assert [len(list(index.parent.glob("*.nbc"))) for index in tmp_path.rglob("*.nbi")] == [1, 1]
