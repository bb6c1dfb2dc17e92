"""Serializing the fused graph as a verified `fused.pt2`."""

from repvit_deploy.frontend.fusion.phases import TORCH_RULES
from repvit_deploy.frontend.lowering.program import deserialize_program, serialize_program
from repvit_deploy.frontend.runners.cpu import TorchRunner
from repvit_deploy.storage.run_directory import FUSED_FILENAME
from repvit_deploy.storage.transaction import VerifiedArtifact, compute_build_key
from repvit_deploy.workflows.export.artifacts import RunFile, RunWriter
from repvit_deploy.workflows.export.context import ExportContext


def create_fused_file(context: ExportContext, writer: RunWriter) -> RunFile:
    """Serialize and verify the fused graph, unless the run has it and verified it on the same dataset."""
    build_key = compute_build_key(context.dataset_fingerprint)
    if writer.has_file(FUSED_FILENAME, build_key):
        return RunFile(FUSED_FILENAME, build_key, None)
    verified_graph = context.get_verified_graph(TORCH_RULES)
    context.progress(f"Saving and verifying {FUSED_FILENAME}")
    content = serialize_program(context.remove_auxiliary_outputs(verified_graph.graph), context.spec)
    check = context.reference.verify_outputs(TorchRunner(deserialize_program(content)), FUSED_FILENAME)
    return RunFile(FUSED_FILENAME, build_key, VerifiedArtifact(content, [verified_graph.float64_check, check]))
