"""Whole commands and scripts, of this checkout or of the release, each in a process of its own."""

import compileall
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

RELEASE = "2750d3f"
CHECKOUT = Path(__file__).resolve().parents[1]
#: Limits numba, NumPy, OpenBLAS, OpenCV and FAISS to AVX2.
AVX2_ONLY = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX512-CLX,AVX_VNNI",
    "OPENCV_IPP": "avx2",
    "FAISS_SIMD_LEVEL": "AVX2",
}


@dataclass(frozen=True)
class Finished:
    seconds: float
    #: The most resident memory of the process and its children together, in GB.
    memory: float
    output: str


@dataclass(frozen=True)
class Version:
    """distlbp as it lies in `folder`, with the libraries of this environment."""

    folder: Path
    interpreter: str = sys.executable

    @classmethod
    def release(cls, work):
        folder = work / RELEASE
        if not folder.exists():
            archive = ["git", "-C", CHECKOUT, "archive", RELEASE, "distlbp"]
            with (
                subprocess.Popen(archive, stdout=subprocess.PIPE) as git,
                tarfile.open(fileobj=git.stdout, mode="r|") as files,
            ):
                files.extractall(folder, filter="data")
        return cls.compiled(folder)

    @classmethod
    def compiled(cls, folder=CHECKOUT):
        """With its bytecode, as pip leaves a package."""
        compileall.compile_dir(folder / "distlbp", quiet=1)
        return cls(folder)

    def command(self, *arguments, **options):
        return self.python("-m", "distlbp", *arguments, **options)

    def python(self, *arguments, status=0, environment=None):
        # -P keeps the current folder, which may be the checkout, off the path.
        command = [self.interpreter, "-P", *map(str, arguments)]
        variables = os.environ | {"PYTHONPATH": str(self.folder)} | (environment or {})
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            start, memory = time.perf_counter(), 0
            process = psutil.Popen(command, env=variables, stdout=output, stderr=errors)
            while (found := _wait(process)) is None:
                memory = max(memory, _resident(process))
            seconds = time.perf_counter() - start
            output.seek(0), errors.seek(0)
            assert found == status, f"{command} ended with {found}:\n{errors.read()}"
            return Finished(seconds, memory / 1e9, output.read())


def _wait(process):
    with suppress(psutil.TimeoutExpired):
        return process.wait(0.05)


def _resident(process):
    with suppress(psutil.NoSuchProcess):
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0
