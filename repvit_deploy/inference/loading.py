"""Load an exported file, or the newest export of a run directory, as a `Pipeline`."""

from pathlib import Path

import numpy as np

from repvit_deploy.backends.registry import find_backend_for_file
from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.predictor import PredictorOptions
from repvit_deploy.core.spec import DEFAULT_MAX_BATCH, Device, check_shape
from repvit_deploy.inference.device import RuntimeKind, select_device
from repvit_deploy.inference.gpu_pipeline import GpuPipeline
from repvit_deploy.inference.model_file import ModelFile, translate_runtime_errors
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.inference.pipeline import Pipeline
from repvit_deploy.inference.run_artifacts import list_current_exports, load_newest_export
from repvit_deploy.storage.run_directory import read_manifest


def resolve_model_file(path: Path, requested_device: Device | None) -> ModelFile:
    """Describe the model at `path`. By default it runs on the CPU, unless there is an engine."""
    is_compiled = find_backend_for_file(path) is not None
    is_run = path.is_dir() and not is_compiled
    if path.is_file() and not is_compiled and path.suffix.lower() != ".onnx":
        raise UserError(f"{path} is not an ONNX file, an engine or a run directory. Export it before running predict.")
    model_paths = [path / name for name in list_current_exports(read_manifest(path))] if is_run else [path]
    runtime_kinds = set(map(_get_runtime_kind, model_paths))
    if requested_device is None and "engine" not in runtime_kinds:
        requested_device = "cpu"
    device = select_device(requested_device, runtime_kinds).device
    return load_newest_export(path, device) if is_run else inspect_model_file(path, device)


def create_pipeline(model_file: ModelFile, options: PredictorOptions) -> Pipeline:
    """Load `model_file` with the precision at which it was verified."""
    model_file = _apply_shape_options(model_file, options)
    spec = model_file.require_spec()
    runner = model_file.create_runner(options.threads or 0, strict_precision=True)
    if runner.is_asynchronous:
        return _create_gpu_pipeline(model_file, runner)

    def run_model(batch: np.ndarray) -> Outputs:
        with translate_runtime_errors(model_file.name):
            return runner(batch)

    can_reshape = not model_file.is_compiled  # a compiled model has bounds on its shapes
    has_dynamic_size = all(model_file.dynamic[1:3] if model_file.channels_last else model_file.dynamic[2:])
    has_dynamic_batch = can_reshape and model_file.dynamic[0]
    pipeline = Pipeline(spec, run_model, has_dynamic_batch, can_reshape and has_dynamic_size)
    if has_dynamic_batch and options.batch is None:  # decoding several images in a row reuses the CPU's caches
        pipeline.max_batch_size = max(spec.batch, DEFAULT_MAX_BATCH)
    return pipeline


def _create_gpu_pipeline(model_file: ModelFile, runner: Runner) -> GpuPipeline:
    """It runs at one shape, because each shape needs its own buffers and CUDA graph."""
    offloaded_model = None
    if not model_file.is_compiled:
        from repvit_deploy.inference.offloading import create_offloaded_model  # it imports onnx

        offloaded_model = create_offloaded_model(model_file, runner)
    return GpuPipeline(model_file.require_spec(), runner, model_file.name, offloaded_model)


def _apply_shape_options(model_file: ModelFile, options: PredictorOptions) -> ModelFile:
    if options.batch is None and options.imgsz is None:
        return model_file
    spec = model_file.require_spec()
    resolved_file = model_file.resolve_shape(options.batch, options.imgsz)
    if resolved_file is None:
        raise UserError(
            f"{model_file.name} was exported for batch {spec.batch} at {spec.imgsz[0]}x{spec.imgsz[1]}. "
            "Another batch or imgsz requires an export with --dynamic for that axis."
        )
    if options.imgsz:
        check_shape(1, options.imgsz, spec.stride)
    return resolved_file


def _get_runtime_kind(path: Path) -> RuntimeKind:
    backend = find_backend_for_file(path)
    return "engine" if backend is not None and backend.compiled_device == "cuda" else "onnx"
