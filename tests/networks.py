"""Tiny ONNX networks: each pools an image to 4 × 4 cells, and multiplies those by a matrix."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CELLS = 4


def matrix(channels=3, seed=0):
    return np.random.default_rng(seed).normal(size=(channels * CELLS**2, 24)).astype(np.float32)


def expected_rows(images, mean=127.5, scale=128, seed=0):
    """What a network gives for images (n, y, x, channels), computed with NumPy."""
    count, height, _, channels = images.shape
    cells = ((images - mean) / scale).reshape(count, CELLS, height // CELLS, CELLS, -1, channels)
    return cells.mean(axis=(2, 4)).transpose(0, 3, 1, 2).reshape(count, -1) @ matrix(channels, seed)


def save_graph(path, nodes, inputs, outputs, constants=None, **options):
    """`inputs` maps names to a type and a shape, and `outputs` lists names."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, *form) for name, form in inputs.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in (constants or {}).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path, **options)
    return path


def save_network(
    path,
    shape=("batch", 3, 32, 32),
    *,
    dtype=TensorProto.FLOAT,
    seed=0,
    then=(),
    outputs=("rows",),
    **options,
):
    """`then` are further nodes, which may read `rows`. Open sides are taken to be 112."""
    is_last = shape[-1] in (1, 3)
    order = [0, 3, 1, 2] if is_last else [0, 1, 2, 3]
    _, channels, *sides = (shape[axis] for axis in order)
    cell = [(side if isinstance(side, int) else 112) // CELLS for side in sides]
    nodes = [
        helper.make_node("Cast", ["images"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=order),
        helper.make_node("AveragePool", ["planes"], ["cells"], kernel_shape=cell, strides=cell),
        helper.make_node("Flatten", ["cells"], ["flat"]),
        helper.make_node("MatMul", ["flat", "matrix"], ["rows"]),
        *then,
    ]
    constants = {"matrix": matrix(channels, seed)}
    return save_graph(path, nodes, {"images": (dtype, shape)}, outputs, constants, **options)
