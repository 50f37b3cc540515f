"""From photos to a network's embeddings: one command against a loop of OpenCV and ONNX Runtime.

The network is ../shared/models/facenet.onnx, or without it a stack of random convolutions. The
manifest needs five landmarks.
"""

import resource
import shutil
from pathlib import Path

import numpy as np
import psutil

import distlbp
from benchmarks.common import print_header, print_row
from benchmarks.processes import CHECKOUT
from distlbp.formats.sources import read_source
from distlbp.locations import Location

REAL_NETWORK = CHECKOUT.parent / "shared/models/facenet.onnx"
GOAL = 1


def random_network(path, side, channels):
    """Six convolutions, of which every other one halves the image, and a mean."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    rng = np.random.default_rng(0)
    nodes = []
    kernels = []
    for layer in range(6):
        inputs = channels if layer else 3
        kernel = rng.normal(0, (4.5 * inputs) ** -0.5, (channels, inputs, 3, 3))
        kernels.append(numpy_helper.from_array(kernel.astype(np.float32), f"k{layer}"))
        strides = [1, 1] if layer % 2 else [2, 2]
        nodes.append(
            helper.make_node("Conv", [f"x{layer}", f"k{layer}"], [f"y{layer}"], strides=strides)
        )
        nodes.append(helper.make_node("Relu", [f"y{layer}"], [f"x{layer + 1}"]))
    nodes.append(helper.make_node("ReduceMean", ["x6"], ["rows"], axes=[2, 3], keepdims=0))
    images = helper.make_tensor_value_info("x0", TensorProto.FLOAT, ["batch", 3, side, side])
    rows = helper.make_tensor_value_info("rows", TensorProto.FLOAT, ["batch", channels])
    graph = helper.make_graph(nodes, "random", [images], [rows], kernels)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return path


def with_processor_time(command):
    """The finished command, and the processor's seconds in it and its workers."""

    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    finished = command()
    return finished, used() - before


def measure(bench):
    folder = bench.folder / "neural"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    network = REAL_NETWORK
    if bench.is_toy or not network.exists():
        network = random_network(folder / "random.onnx", 112, bench.size(128, 8))
    manifest = Location.of(bench.source).url
    photos = read_source(manifest)
    few = photos[["location", "subject", *photos.filter(regex="_[xy]$")]][:4]
    few = few.rename(columns={"location": "path"})
    distlbp.train(few, folder / "model.zarr", "onnx", {"weights": network})
    distlbp.encode(folder / "model.zarr", few).compute()  # Compiles the kernels.

    script = Path(__file__).with_name("onnx_script.py")
    encode = "encode", folder / "model.zarr", manifest, folder / "features.zarr"
    commands = {
        "A loop of OpenCV and ONNX Runtime": lambda: bench.ours.python(
            script, manifest, network, folder / "rows.npy"
        ),
        "`distlbp encode`": lambda: bench.ours.command(*encode),
    }
    cores = psutil.cpu_count()
    print_header(
        f"{len(photos):,} photos, {cores} cores", "Seconds", "Of the processor", "GB in all"
    )
    seconds = []
    for name, command in commands.items():
        finished, processor = with_processor_time(command)
        print_row(name, f"{finished.seconds:.1f}", f"{processor:.1f}", f"{finished.memory:.2f}")
        seconds.append(finished.seconds)

    theirs = np.load(folder / "rows.npy")
    ours = distlbp.open_dataset(folder / "features.zarr")["feature"].to_numpy()
    ours = ours[:, : theirs.shape[1]].astype(float)
    norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    cosines = (ours * theirs).sum(axis=1) / norms
    assert np.median(cosines) > 0.999, "the two give other embeddings"
    print(f"\nThe cosine between a face's two embeddings is at least {cosines.min():.5f}.")
    bench.gap("Photos to embeddings", seconds[1], "OpenCV and ONNX Runtime", seconds[0], GOAL)
