"""Finding out before a long search whether the backend's compiler accepts the model."""

from repvit_deploy.backends.registry import get_backend
from repvit_deploy.core.options.export import OnnxOptions
from repvit_deploy.onnx_passes.editor import serialize_model
from repvit_deploy.workflows.export.context import ExportContext
from repvit_deploy.workflows.export.fp32 import export_fp32_model


def require_compiler_support(context: ExportContext, options: OnnxOptions) -> None:
    """Compile and verify the FP32 model. A GPU backend is skipped, because its build takes minutes."""
    backend = get_backend(options.resolved_target)
    if not backend.compiled_suffixes or backend.compiled_device != "cpu":
        return
    model, _ = export_fp32_model(context, backend.get_rewrite_rules("fp32"))
    context.progress(f"Checking that the model converts to {backend.compiled_format_name}")
    runner = backend.create_deployed_runner(serialize_model(model), "fp32")
    context.reference.verify_outputs(runner, f"the fp32 {backend.compiled_noun}")
