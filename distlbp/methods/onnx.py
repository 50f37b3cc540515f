"""Any neural face model in an ONNX file, run by ONNX Runtime. The model store keeps its weights."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
import xarray as xr
from pydantic import Field, field_validator

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of, without_passwords
from distlbp.faces import TEMPLATE_SIDE, FaceBlock, as_rgb
from distlbp.formats.files import reading
from distlbp.locations import Location
from distlbp.methods.base import MOST_VECTOR_LENGTH, Method, load_once
from distlbp.methods.training import Training
from distlbp.parts import Side

#: A stored model names its weights by this and their hash, in place of a file.
_HASH_PREFIX = "sha256:"
#: The limit of the format.
_MOST_BYTES = 2**31 - 1
_INPUT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
_PROVIDER_SUFFIX = "executionprovider"
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
#: A face's embedding may change by this share of its largest element when its batch changes.
_BATCH_TOLERANCE = 0.01


class Onnx(Method):
    """A network's embeddings of faces on the ArcFace template.

    A row holds the float32 embedding, with `mirror` added to that of the mirror image.
    """

    name = "onnx"
    unfit_scorings = ("stumps", "chi-square")
    frontalizes: ClassVar[bool] = False
    colour: ClassVar[bool] = cast(bool, property(lambda self: self.channels != "grey"))

    weights: str = ""
    mean: tuple[float, ...] = (127.5,)
    scale: tuple[Annotated[float, Field(gt=0)], ...] = (128.0,)
    channels: Literal["rgb", "bgr", "grey"] = "rgb"
    mirror: bool = False
    size: Side = TEMPLATE_SIDE
    output: str = ""
    batch: Annotated[int, Field(ge=1, le=256)] = 4
    providers: str = "cpu"

    #: `_HASH_PREFIX` and the hash of the weights; blank without any.
    _hash: str = ""

    @field_validator("weights", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        for name in ("mean", "scale"):
            self.require(name, len(getattr(self, name)) in (1, 3), "one number, or three")
        self._hash = self.weights
        if self._has_file:
            weights = read_weights(Location.of(self.weights))
            self._hash = _hash_of(weights)
            self._checked_length(weights)

    @property
    def learns_rows(self) -> bool:
        return False

    @property
    def parameters(self) -> dict[str, Any]:
        return super().parameters | {"weights": without_passwords(self.weights)}

    @property
    def spec(self) -> dict[str, Any]:
        """A model depends on the content of the file, and not on where that lay."""
        if not self.weights:
            raise DistlbpError(
                "The method onnx needs a network. Set its parameter weights to an ONNX file."
            )
        return super().spec | {"parameters": self.parameters | {"weights": self._hash}}

    def learn(self, training: Training) -> xr.Dataset:
        if not self._has_file:
            raise DistlbpError(f"onnx.weights must be an ONNX file; got {self.weights!r}.")
        weights = read_weights(Location.of(self.weights))
        if _hash_of(weights) != self._hash:
            raise DistlbpError(f"{self._title} changed while it was being read. Try again.")
        return xr.Dataset(
            {"onnx_weights": ("onnx_byte", weights), "onnx_length": self._checked_length(weights)}
        )

    def row_length(self, learnt: xr.Dataset) -> int:
        return int(learnt["onnx_length"])

    def extract(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        network = self._network(learnt["onnx_weights"].to_numpy())
        crops = as_rgb(faces.crops(self._crop_shape(network), self.preprocess))
        rows = self._embed(network, crops)
        if self.mirror:
            rows += self._embed(network, crops[:, :, ::-1])
        return rows

    def describe(self, model: xr.Dataset) -> Iterator[str]:
        yield (
            f"It is a neural network of {model['onnx_weights'].size / 1e6:,.1f} MB, trained on "
            f"other data, with embeddings of {self.row_length(model):,} numbers. Nothing here can "
            "tell whether that data held the test subjects."
        )

    @property
    def _has_file(self) -> bool:
        return bool(self.weights) and not self.weights.startswith(_HASH_PREFIX)

    @property
    def _title(self) -> str:
        """What messages call the network."""
        return str(Location.of(self.weights)) if self._has_file else "The model's network"

    def _network(self, weights: Array) -> "Network":
        load = partial(Network.load, weights, self.providers, self._title)
        return load_once((self._hash, self.providers), load)

    def _crop_shape(self, network: "Network") -> tuple[int, int]:
        return network.height or self.size, network.width or self.size

    def _checked_length(self, weights: Array) -> int:
        """The length of an embedding. Refuses a network that cannot be a face model."""
        check = partial(self._try_network, self._network(weights))
        return load_once((self._hash, repr(self)), check)

    def _try_network(self, network: "Network") -> int:
        noise = np.random.default_rng(0).integers(0, 256, (*self._crop_shape(network), 3), np.uint8)
        dark = noise // 4
        rows = self._embed(network, np.stack([noise, dark]))
        if np.array_equal(rows[0], rows[1]):
            raise _no_face_model(self._title, "it gives one output for different images")
        alone = self._embed(network, noise[None])[0]
        if np.abs(alone - rows[0]).max() > _BATCH_TOLERANCE * np.abs(rows).max():
            raise DistlbpError(
                f"{self._title} gives an image other numbers in another batch. Export it in "
                "evaluation mode, without dropout or the statistics of a batch."
            )
        return int(rows.shape[1])

    def _embed(self, network: "Network", crops: Array) -> Array:
        """float32 (faces, length), from RGB crops."""
        size = network.batch or self.batch
        parts = []
        for start in range(0, len(crops), size):
            # A short batch is filled up, since a runtime may round otherwise for another shape.
            members = np.minimum(start + np.arange(size), len(crops) - 1)
            outputs = network.run(self._input(network, crops[members]), self._title)
            parts.append(self._embeddings(outputs, size))
        rows = np.concatenate(parts)[: len(crops)]
        if not np.isfinite(rows).all():
            raise DistlbpError(
                f"{self._title} gives NaN or infinity. Check its weights, and that the parameters "
                "mean and scale are those of its training."
            )
        return rows

    def _input(self, network: "Network", crops: Array) -> Array:
        """RGB crops as the network takes them."""
        pixels = crops.astype(np.float32)
        if network.channels == 1:
            pixels = np.rint(pixels @ _LUMA)[..., None]
        elif self.channels == "bgr":
            pixels = pixels[..., ::-1]
        # With the channels first, each step below runs over long contiguous rows.
        planes = np.ascontiguousarray(np.moveaxis(pixels, -1, 1))
        if network.dtype != np.uint8:
            if max(len(self.mean), len(self.scale)) > network.channels:
                raise DistlbpError(f"{self._title} takes one channel, so give one mean and scale.")
            planes -= np.array(self.mean, np.float32)[:, None, None]
            planes /= np.array(self.scale, np.float32)[:, None, None]
        ordered = np.moveaxis(planes, 1, -1) if network.has_channels_last else planes
        return np.ascontiguousarray(ordered, network.dtype)

    def _embeddings(self, outputs: dict[str, Any], faces: int) -> Array:
        """The output that `output` names, or else the only one with a vector for each face."""
        if self.output and self.output not in outputs:
            raise DistlbpError(
                f"{self._title} has no output {self.output!r}. Choose from {some_of(outputs, 12)}."
            )
        names = [self.output] if self.output else list(outputs)
        vectors = [name for name in names if _holds_vectors(outputs[name], faces)]
        if not vectors:
            found = some_of(f"{name} {np.shape(outputs[name])}" for name in names)
            problem = f"it gives {found} for {faces} image(s), and not one vector for each"
            raise _no_face_model(self._title, problem)
        if len(vectors) > 1:
            raise DistlbpError(
                f"{self._title} gives several vectors for a face: {some_of(vectors, 12)}. If one "
                "is the embedding, name it with the parameter output."
            )
        return np.array(outputs[vectors[0]], np.float32).reshape(faces, -1)


@dataclass(frozen=True)
class Network:
    """A session of ONNX Runtime, and the form of its input. Sizes that a file leaves open are None.

    Threads may share it.
    """

    session: Any
    batch: int | None
    channels: int
    height: int | None
    width: int | None
    has_channels_last: bool
    dtype: Any

    @classmethod
    def load(cls, weights: Array, providers: str, title: str) -> "Network":
        """From the bytes of an ONNX file, which messages call `title`."""
        session = _start_session(weights, providers, title)
        inputs = session.get_inputs()
        if len(inputs) != 1:
            names = some_of(each.name for each in inputs)
            raise _no_face_model(title, f"it has {len(inputs)} inputs ({names}), and not one")
        declared = inputs[0]
        sizes = [size if isinstance(size, int) and size > 0 else None for size in declared.shape]
        is_first = len(sizes) == 4 and sizes[1] in (1, 3)
        is_last = len(sizes) == 4 and sizes[3] in (1, 3)
        if is_first == is_last or declared.type not in _INPUT_TYPES:
            problem = f"it takes {declared.type} {declared.shape}, and not a batch of images"
            raise _no_face_model(title, f"{problem} with 1 or 3 channels")
        if is_last:
            batch, height, width, channels = sizes
        else:
            batch, channels, height, width = sizes
        assert channels is not None
        return cls(session, batch, channels, height, width, is_last, _INPUT_TYPES[declared.type])

    def run(self, images: Array, title: str) -> dict[str, Any]:
        """Every output, by its name."""
        try:
            outputs = self.session.run(None, {self.session.get_inputs()[0].name: images})
        except Exception as error:  # The runtime's errors share no narrower class.
            raise DistlbpError(
                f"{title} fails on an input of shape {images.shape}: {_one_line(error)}. If it "
                "needs another shape than it declares, set the parameter batch or size."
            ) from error
        return dict(zip((each.name for each in self.session.get_outputs()), outputs, strict=True))


def read_weights(file: Location) -> Array:
    """The bytes of an ONNX file as uint8, with any weights that it keeps in files beside it."""
    onnx = _import_extra("onnx")
    with reading(file, seeks=False) as stream:
        if file.size() > _MOST_BYTES:
            raise DistlbpError(f"{file} is larger than 2 GiB, the limit of an ONNX file.")
        data = stream.read()
    try:
        model = onnx.load_model_from_string(data)
    except Exception as error:  # Protobuf's own, of whichever implementation is installed.
        raise DistlbpError(
            f"{file} is not an ONNX file, or is not whole. If it is a model of another framework, "
            "export it to ONNX."
        ) from error
    if any(each.data_location == onnx.TensorProto.EXTERNAL for each in model.graph.initializer):
        try:
            onnx.load_external_data_for_model(model, file.parent.url)
            data = model.SerializeToString()
        except Exception as error:
            raise DistlbpError(
                f"{file} keeps its weights in another file, which must lie beside it on a local "
                f"disk and hold under 2 GiB: {_one_line(error)}."
            ) from error
    return np.frombuffer(data, np.uint8)


def _start_session(weights: Array, providers: str, title: str) -> Any:
    runtime = _import_extra("onnxruntime")
    wanted = [_provider_name(each, runtime.get_all_providers()) for each in providers.split(",")]
    available = runtime.get_available_providers()
    unavailable = DistlbpError(
        f"ONNX Runtime cannot start {' or '.join(wanted)} on this machine, where it has "
        f"{', '.join(available)}. Install a build that can, or add cpu to the parameter providers."
    )
    usable = [name for name in dict.fromkeys(wanted) if name in available]
    if not usable:
        raise unavailable
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1  # Dask owns the parallelism.
    options.log_severity_level = 4  # Its errors are raised too, and need not be printed twice.
    try:
        session = runtime.InferenceSession(weights.tobytes(), options, usable, enable_fallback=0)
    except Exception as error:  # The runtime's errors share no narrower class.
        raise DistlbpError(f"ONNX Runtime cannot load {title}: {_one_line(error)}.") from error
    # A provider that lacks its drivers is replaced by the processor, without an error.
    if not set(usable) & set(session.get_providers()):
        raise unavailable
    return session


def _provider_name(given: str, known: list[str]) -> str:
    """The runtime's name for a provider, such as CUDAExecutionProvider for ``cuda``."""
    by_short_name = {name.lower().removesuffix(_PROVIDER_SUFFIX): name for name in known}
    short = given.strip().lower().removesuffix(_PROVIDER_SUFFIX)
    if short not in by_short_name:
        raise DistlbpError(
            f"There is no execution provider {given!r}. Choose from {', '.join(by_short_name)}."
        )
    return by_short_name[short]


def _holds_vectors(output: Any, faces: int) -> bool:
    """Whether an output is numbers of the shape (faces, length), apart from further axes of 1."""
    if not isinstance(output, np.ndarray) or output.dtype.kind not in "fiu":
        return False
    lengths = [length for length in output.shape[1:] if length != 1]
    is_table = output.shape[:1] == (faces,) and len(lengths) == 1
    return is_table and 1 < lengths[0] <= MOST_VECTOR_LENGTH


def _hash_of(weights: Array) -> str:
    return _HASH_PREFIX + hashlib.sha256(weights.data).hexdigest()


def _no_face_model(title: str, problem: str) -> DistlbpError:
    return DistlbpError(f"{title} is not a face recognition model: {problem}.")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400].rstrip(".")


def _import_extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise DistlbpError(
            f"The method onnx needs {module} ({error}). Install distlbp's extra 'onnx', on every "
            "worker too."
        ) from error
