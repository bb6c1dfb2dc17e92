"""A few inputs with the checkpoint's outputs, stored in a run to verify its files where the checkpoint is absent."""

import io
import math
import zipfile
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np

from repvit_deploy.core.arrays import ForwardFunction, Outputs
from repvit_deploy.core.errors import UserError, summarize_error
from repvit_deploy.core.spec import Letterbox, ModelSpec, Precision, format_count
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.images import PreprocessedImage, create_input_batch, generate_synthetic_image
from repvit_deploy.data.samples import SampleInputs
from repvit_deploy.evaluation.equivalence.reference import FP16, FP32, Reference, Tolerance
from repvit_deploy.onnx_passes.letterbox import compute_bilinear_taps
from repvit_deploy.storage.manifest import ReferenceOutputsReport
from repvit_deploy.storage.transaction import VerifiedArtifact
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.decoders.base import OutputDecoder

_IMAGE_COUNT = 2
# Images are stored at no more than these dimensions, and are upscaled for inference.
_MAX_SYNTHETIC_DIMENSION = 160
_MAX_REAL_DIMENSION = 512
_VALUES_PER_IMAGE = 2**15  # for all outputs together
_FIRST_SEED = 1000  # differs from the seeds of the images on which the file was verified
_MAX_ARCHIVE_BYTES = 256 * 2**20
_INT8 = Tolerance(FP16.default, 3, 1.0)


def get_engine_tolerance(source_precision: Precision, engine_precision: Precision) -> Tolerance:
    """Return the tolerance whose baseline error is that of the source file against its reference outputs."""
    if source_precision == "int8":
        return _INT8
    if source_precision == "fp16":
        return replace(FP16, baseline_factor=3)
    return FP32 if engine_precision == "fp32" else FP16


@dataclass(frozen=True)
class ReferenceOutputs:
    spec: ModelSpec  # of the whole file
    images: np.ndarray  # images x height x width x channels, RGB
    outputs: list[Outputs]  # for each batch, subsampled
    has_real_images: bool  # False for synthetic images

    @classmethod
    def record_outputs(cls, network: ForwardFunction, spec: ModelSpec, dataset: Dataset | None) -> "ReferenceOutputs":
        """Run `network` on images from `dataset`, or on synthetic images if `dataset` is None."""
        dimension = min(_MAX_REAL_DIMENSION if dataset else _MAX_SYNTHETIC_DIMENSION, max(spec.imgsz))
        size = Letterbox.fit_image(spec.imgsz, (dimension, dimension)).content_size
        if dataset:
            all_images = dataset.load_preprocessed_images(dataset.held_out + dataset.calibration, spec, size)
            images = list(islice(all_images, _IMAGE_COUNT))
        else:
            images = [
                generate_synthetic_image(_FIRST_SEED + index, spec.channels, size) for index in range(_IMAGE_COUNT)
            ]
        inputs = cls(spec, np.stack([image.pixels for image in images]), [], dataset is not None)
        return replace(
            inputs, outputs=[inputs._subsample_outputs(network(batch)) for batch in inputs._create_batches()]
        )

    @classmethod
    def load_archive(cls, content: bytes, spec: ModelSpec, file_name: str) -> "ReferenceOutputs":
        try:
            if sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(content)).infolist()) > _MAX_ARCHIVE_BYTES:
                raise UserError(f"{file_name} unpacks to more than the limit of {_MAX_ARCHIVE_BYTES >> 20} MiB.")
            arrays = np.load(io.BytesIO(content), allow_pickle=False)
            inputs = cls(spec, arrays["pictures"], [], bool(arrays["real"]))
            outputs = [
                [arrays[_get_output_key(batch_index, index)] for index in range(len(spec.output_names))]
                for batch_index in range(len(inputs._create_batches()))
            ]
            return replace(inputs, outputs=outputs)
        except (zipfile.BadZipFile, KeyError, ValueError, IndexError) as error:
            raise UserError(f"{file_name} does not contain reference outputs ({summarize_error(error)}).") from error

    def create_artifact(self, network: ForwardFunction) -> VerifiedArtifact:
        """Create the archive. The errors of `network`, which is the verified export, become the baseline errors."""
        errors: dict[str, float] = {}
        for batch, expected in zip(self._create_batches(), self.outputs, strict=True):
            actual = self._subsample_outputs(network(batch))
            for part, error in self._network_decoder.compute_errors(expected, actual).items():
                errors[part] = max(errors.get(part, 0.0), min(error, 1.0))
        report = ReferenceOutputsReport(has_real_images=self.has_real_images, baseline_errors=errors)
        return VerifiedArtifact(self._serialize_archive(), [], answers=report)

    def create_reference(self, baseline_errors: dict[str, float]) -> Reference:
        """Create the reference for a network that is wrapped by `add_subsampling`."""
        batches = self._create_batches()
        outputs_by_batch_id = {id(batch): outputs for batch, outputs in zip(batches, self.outputs, strict=True)}
        image_kind = "real image" if self.has_real_images else "seeded image"
        samples = SampleInputs(batches, f"the reference outputs for {format_count(len(self.images), image_kind)}")
        return Reference.from_forward(
            self._network_decoder, samples, lambda batch: outputs_by_batch_id[id(batch)], baseline_errors
        )

    def add_subsampling(self, network: ForwardFunction) -> ForwardFunction:
        return lambda batch: self._subsample_outputs(network(batch))

    @cached_property
    def _network_decoder(self) -> OutputDecoder:
        """The decoder of the outputs before NMS. On synthetic images, the outputs after NMS would be all zeros."""
        return create_decoder(create_decoder(self.spec).get_spec_without_nms())

    def _create_batches(self) -> list[np.ndarray]:
        """Upscale the images to the input size, and repeat them to fill the last batch."""
        spec = self.spec
        content_region = (0, 0, *spec.imgsz[::-1])
        images = [
            PreprocessedImage(_upscale_stored_image(pixels, spec.imgsz), content_region) for pixels in self.images
        ]
        padded_count = spec.batch * math.ceil(len(images) / spec.batch)
        images = list(islice(cycle(images), padded_count))
        return [
            create_input_batch(images[start : start + spec.batch], spec) for start in range(0, padded_count, spec.batch)
        ]

    def _subsample_outputs(self, outputs: Outputs) -> Outputs:
        image_count = min(self.spec.batch, _IMAGE_COUNT)
        subsampled_outputs = []
        for index, output in enumerate(outputs[: len(self.spec.output_names)]):
            if output.shape[:1] == (self.spec.batch,):
                output = output[:image_count]
            subsampled_outputs.append(
                self._network_decoder.subsample_output(output, index, image_count, _VALUES_PER_IMAGE)
            )
        return subsampled_outputs

    def _serialize_archive(self) -> bytes:
        arrays: dict[str, Any] = {"pictures": self.images, "real": np.array(self.has_real_images)}
        for batch_index, outputs in enumerate(self.outputs):
            arrays |= {_get_output_key(batch_index, index): output for index, output in enumerate(outputs)}
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays)
        return buffer.getvalue()


def _get_output_key(batch_index: int, output_index: int) -> str:
    return f"batch{batch_index}.output{output_index}"


def _upscale_stored_image(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Interpolate bilinearly, with the rounding that is part of the stored format.

    The stored outputs are valid only for exactly these pixels. OpenCV's differ by a gray level, depending on the CPU.
    """
    left_indices, right_indices, x_weights = compute_bilinear_taps(pixels.shape[1], size[1])
    rows = pixels[:, left_indices] * (1 - x_weights[:, None]) + pixels[:, right_indices] * x_weights[:, None]
    top_indices, bottom_indices, y_weights = compute_bilinear_taps(pixels.shape[0], size[0])
    image = rows[top_indices] * (1 - y_weights[:, None, None]) + rows[bottom_indices] * y_weights[:, None, None]
    return (image + 0.5).astype(np.uint8)
