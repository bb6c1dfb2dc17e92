"""The training batches of distillation: augmented images with the outputs of the unpruned model."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from repvit_deploy.backends.registry import get_reference_backend
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.mixed_precision import build_device_module
from repvit_deploy.frontend.lowering.onnx_lowering import lower_to_onnx, simplify_onnx
from repvit_deploy.frontend.pruning.augmentation import AugmentedBatchSampler
from repvit_deploy.frontend.pruning.workers import Workers
from repvit_deploy.onnx_passes.editor import serialize_model

type TensorFunction = Callable[[Tensor], Sequence[Tensor]]
type TrainingBatch = tuple[Tensor, list[Tensor]]  # uint8 pixels, and the outputs of the unpruned model

_USES_PER_BATCH = 8  # A forward pass of the teacher costs more than a training step of the student.
_MAX_CACHE_BYTES = 2**30
_MAX_CACHED_BATCH_COUNT = 1000


class Teacher:
    def __init__(self, forward: TensorFunction, sampler: AugmentedBatchSampler, workers: Workers, seed: int) -> None:
        self.normalize_pixels = sampler.normalize_pixels
        self._forward = forward
        self._sampler = sampler
        self._workers = workers
        self._random = random.Random(seed)
        self._cached_batches: list[TrainingBatch] = []
        self._call_count = 0

    def create_batches(self, pixel_batches: Sequence[Tensor]) -> list[TrainingBatch]:
        return self._workers.map(
            lambda pixels: (pixels, list(self._forward(self.normalize_pixels(pixels)))), pixel_batches
        )

    def sample_batches(self, count: int) -> list[TrainingBatch]:
        """Return new batches once in `_USES_PER_BATCH` calls, and otherwise random cached ones."""
        self._call_count += 1
        if self._call_count % _USES_PER_BATCH and len(self._cached_batches) >= count:
            return self._random.sample(self._cached_batches, count)
        batches = self.create_batches([self._sampler.sample_pixels() for _ in range(count)])
        pixels, targets = batches[0]
        batch_bytes = sum(tensor.nbytes for tensor in (pixels, *targets))
        capacity = min(max(_MAX_CACHE_BYTES // batch_bytes, count), _MAX_CACHED_BATCH_COUNT)
        self._cached_batches = [*self._cached_batches, *batches][-capacity:]
        return batches


def create_teacher_function(graph: Graph, spec: ModelSpec, thread_count: int, device: str) -> TensorFunction:
    """On a CPU, run `graph` in the reference runtime, which is half again as fast as torch."""
    if device != "cpu":
        return build_device_module(graph, device, channels_last=True)
    onnx_content = serialize_model(simplify_onnx(lower_to_onnx(graph, spec, ())))
    runner = get_reference_backend().create_runner(onnx_content, thread_count=thread_count)
    return lambda images: [torch.tensor(output) for output in runner(images.contiguous().numpy())]
