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

KERNELS = """
import hashlib, json, numpy as np
from distlbp.kernels import chi_square, circular, histograms, mblbp, screening, stump_sum, warp
from distlbp.kernels import gradients, inner_product, window_stumps
rng = np.random.default_rng(0)
images = rng.integers(0, 256, (3, 50, 70), np.uint8)
counts = rng.integers(0, 9, (140, 192)).astype(np.uint16)
weights = rng.integers(-999, 999, 192)
labels = histograms.relabel(images, np.arange(256) % 64)
results = [
    *mblbp.mblbp_codes(images, [3, 21]),
    circular.lbp_codes(images, 2),
    gradients.gradient_histograms(images[:, :22, :22], 5),
    warp.warp(images, np.array([[1.7, 0.3, 1.1], [-0.3, 1.7, 2.2]]), (20, 30)),
    histograms.count_labels(labels, np.array([[1, 2, 30, 40, 5]])),
    screening.count_near(screening.running_histograms(labels, 2, 20, 4), [[0, 2]], [[1, 9]]),
]
for comparator in (
    stump_sum.StumpSum(counts[0] // 3, weights),
    chi_square.ChiSquare(rng.integers(1, 40, 192) / 7),
    window_stumps.WindowStumpSum(counts[0] % 3, weights + 2000, weights),
):
    results.append(comparator.compare(counts[:9], comparator.prepare(counts)))
    results.append(comparator.pairs(counts[:9], counts[9:18]))
vectors = inner_product.integer_rows(counts - 4.0, 100, rng.integers(-99, 99, 140) / 7)
product = inner_product.InnerProduct(100)
results.append(product.compare(vectors[:9], product.prepare(vectors)))
results.append(product.pairs(vectors[:9], vectors[9:18]))
fast = {"mblbp": mblbp._code_images, "lbp": circular._code_images,
        "stumps": stump_sum._sum_stumps, "chi-square": chi_square._sum_terms,
        "inner product": inner_product._multiply}
print(json.dumps({
    "digests": [hashlib.sha256(result.tobytes()).hexdigest() for result in results],
    "assembly": {
        name: "".join(each.inspect_asm(*each.signatures) for each in kernel.compiled.values())
        for name, kernel in fast.items()
    },
}))
"""
PACKED = {"mblbp": "psubw", "lbp": "pcmpgtd", "stumps": "psubw", "chi-square": "divps"}
PACKED["inner product"] = "paddd"


def run_kernels(cache, **environment):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)} | environment
    command = [sys.executable, "-c", KERNELS]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for other x86 processors")
def test_other_cpus_give_the_same_bits_from_vector_code(tmp_path):
    native = run_kernels(tmp_path / "native")
    for name, features, register in [("haswell", "+avx2", "ymm"), ("generic", "", "xmm")]:
        other = run_kernels(tmp_path / name, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
        assert other["digests"] == native["digests"]
        for loop, instruction in PACKED.items():
            assert re.search(rf"{instruction}\s.*%{register}", other["assembly"][loop]), loop
            assert "%zmm" not in other["assembly"][loop]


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
