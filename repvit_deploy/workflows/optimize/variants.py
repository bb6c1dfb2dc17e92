"""The combinations of backend and precision that the search tries for each model."""

from dataclasses import dataclass

from repvit_deploy.backends.base import Backend
from repvit_deploy.backends.registry import get_backend, get_reference_backend, list_backends
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.export import ExportOptions
from repvit_deploy.core.options.optimize import OptimizeOptions
from repvit_deploy.core.spec import Precision


@dataclass(frozen=True, eq=False)
class Variant:
    backend: Backend
    options: ExportOptions

    @property
    def precision(self) -> Precision:
        return self.options.resolved_precision

    @property
    def is_compiled(self) -> bool:
        return self.backend.is_compilation_requested(self.options)

    @property
    def name(self) -> str:
        return f"{self.precision.upper()}, {self.backend.name}"


def list_variants(options: OptimizeOptions) -> list[Variant]:
    """Return the variants of each target, FP32 first. Raise `UserError` if a requested target cannot run here."""
    backends = list(map(get_backend, options.target)) if options.target else _list_default_backends()
    shared_options = options.model_dump(include=set(ExportOptions.model_fields) - {"target"})
    variants = []
    for backend in backends:
        for precision in backend.supported_precisions:
            if precision == "fp16" and not backend.compiled_suffixes:
                continue  # a CPU runtime converts an FP16 ONNX file back to FP32
            # A backend that only a GPU can time is timed as an engine.
            target_options = {"target": backend.name, "precision": precision, "trt": backend.is_simulated_on_cpu}
            variant = Variant(backend, ExportOptions.parse(shared_options | target_options))
            backend.check_installation(variant.options)
            variants.append(variant)
        if backend.compiled_suffixes and (problem := backend.find_compiled_runtime_problem()):
            raise UserError(f"optimize times each model, and --target {backend.name} cannot run here: {problem}")
    return variants


def _list_default_backends() -> list[Backend]:
    """Return the installed backends that run ONNX files, so that the default result is always an ONNX file."""
    backends = [get_reference_backend()]
    for backend in list_backends():
        if backend in backends or backend.compiled_suffixes:
            continue
        try:
            backend.check_installation()
        except UserError:
            continue
        backends.append(backend)
    return backends
