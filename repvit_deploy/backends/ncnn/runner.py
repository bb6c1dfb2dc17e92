"""NCNN on the CPU."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np

from repvit_deploy.backends.ncnn.model_directory import list_layer_types, open_model_directory
from repvit_deploy.backends.runner import PROFILED_CALL_COUNT, NodeTime, Runner
from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.installation import require_package
from repvit_deploy.core.spec import Precision

_KEEP_INTERNAL_LAYOUT = 1  # the `type` argument of `extract` that skips the conversion to unpacked FP32


def import_ncnn() -> Any:
    require_package("ncnn", "An NCNN model")
    import ncnn

    return ncnn


def find_unsupported_layers(graph_text: str) -> list[str]:
    """pnnx writes an operator that it cannot convert under its own name, such as `torch.topk`."""
    ncnn = import_ncnn()
    return [layer_type for layer_type in list_layer_types(graph_text) if ncnn.layer_to_index(layer_type) < 0]


class NcnnRunner(Runner):
    """Runs the model in `directory` at the precision that it was exported with."""

    runtime = "ncnn"

    def __init__(self, directory: Path, thread_count: int = 0) -> None:
        self._ncnn = import_ncnn()
        model = open_model_directory(directory)
        graph_text = model.graph_path.read_text("utf-8-sig", errors="replace")
        if layer_types := find_unsupported_layers(graph_text):
            raise UserError(f"{model.graph_path} has layers that NCNN does not implement: {', '.join(layer_types)}.")
        self.network = self._ncnn.Net()
        _set_options(self.network.opt, model.precision, thread_count)  # loading prepares the weights for these options
        if self.network.load_param_mem(graph_text):
            raise UserError(f"NCNN cannot parse {model.graph_path}.")
        if self.network.load_model(str(model.weights_path)):
            raise UserError(f"{model.weights_path} is truncated, or does not belong to {model.graph_path.name}.")
        input_names = self.network.input_names()
        if len(input_names) != 1:
            raise UserError(f"{model.graph_path} has {len(input_names)} inputs, and the NCNN runner supports one.")
        self.input_name = input_names[0]
        self._input_shape = model.input_shape
        self._output_shapes = model.output_shapes
        if self._output_shapes is None:
            self._output_names = sorted(self.network.output_names(), key=lambda name: (len(name), name))  # out9, out10
        else:  # `output_names` also lists the unused results of a split
            self._output_names = [f"out{index}" for index in range(len(self._output_shapes))]

    def __call__(self, images: np.ndarray) -> Outputs:
        with self._create_extractor(images) as extractor:
            outputs = [np.array(_extract_blob(extractor, name))[None] for name in self._output_names]
        if self._output_shapes is None:
            return outputs
        for name, output, shape in zip(self._output_names, outputs, self._output_shapes, strict=True):
            if output.size != math.prod(shape):
                raise UserError(f"The NCNN output '{name}' has the shape {list(output.shape)}, expected {shape}.")
        return [output.reshape(shape) for output, shape in zip(outputs, self._output_shapes, strict=True)]

    def profile_nodes(self, images: np.ndarray) -> list[NodeTime]:
        """An extractor computes only the layers that a blob needs, so extracting each in order times one layer."""
        node_times = []
        allocator = self._ncnn.PoolAllocator()  # with the network's own allocator, `extract` copies each blob
        for _ in range(PROFILED_CALL_COUNT):
            with self._create_extractor(images) as extractor:
                extractor.set_blob_allocator(allocator)
                for layer in self.network.layers():
                    blob_index = layer.tops[0]
                    start = time.perf_counter()
                    extractor.extract(blob_index, self._ncnn.Mat(), _KEEP_INTERNAL_LAYOUT)
                    node_times.append((layer.name, layer.type, 1000 * (time.perf_counter() - start)))
        return node_times

    def _create_extractor(self, images: np.ndarray) -> Any:
        # NCNN checks no shape: a graph that has constants for another size reads out of bounds.
        is_valid = images.ndim == 4 and all(
            expected in (0, actual) for expected, actual in zip(self._input_shape, images.shape, strict=True)
        )
        if not is_valid:
            raise UserError(f"The NCNN model takes an input of {list(self._input_shape)}, not {list(images.shape)}.")
        image = np.ascontiguousarray(images[0], np.float32)
        extractor = self.network.create_extractor()
        # `Mat` borrows the array. The clone has NCNN's alignment, and a layer can overwrite it in place.
        extractor.input(self.input_name, self._ncnn.Mat(image).clone())
        return extractor


def _set_options(options: Any, precision: Precision, thread_count: int) -> None:
    """Set every precision switch. By default, NCNN computes any model in FP16 on a CPU that supports it."""
    is_fp16 = precision == "fp16"
    options.use_fp16_packed = is_fp16
    options.use_fp16_storage = is_fp16
    options.use_fp16_arithmetic = is_fp16
    options.use_bf16_packed = False
    options.use_bf16_storage = False
    options.use_vulkan_compute = False
    if thread_count:
        options.num_threads = thread_count


def _extract_blob(extractor: Any, name: str) -> Any:
    status, blob = extractor.extract(name)
    if status or blob.empty():
        raise UserError(f"NCNN cannot compute the output '{name}': status {status}.")
    return blob
