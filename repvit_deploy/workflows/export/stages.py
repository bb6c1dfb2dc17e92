"""An export as a list of stages. An export from ONNX shares the last stages of an export from a checkpoint."""

from collections.abc import Sequence
from typing import Any

from repvit_deploy.storage.transaction import Run
from repvit_deploy.workflows.export.artifacts import ExportJob, OnnxArtifact, Stage
from repvit_deploy.workflows.export.compilation import compile_model
from repvit_deploy.workflows.export.export_from_onnx import load_onnx


def list_checkpoint_stages() -> list[Stage]:
    from repvit_deploy.workflows.export import checkpoint_stages, resize_accuracy  # these import torch

    return [
        checkpoint_stages.load_checkpoint,  # CheckpointSource -> GraphArtifact
        checkpoint_stages.add_fused_program,
        checkpoint_stages.prune_graph,
        checkpoint_stages.export_onnx,  # GraphArtifact -> OnnxArtifact
        compile_model,
        resize_accuracy.add_resize_accuracy,  # after `compile_model`, which can select a more accurate ONNX file
        write_run,  # OnnxArtifact -> Run
    ]


def list_onnx_stages() -> list[Stage]:
    return [
        load_onnx,  # Source -> OnnxArtifact
        compile_model,
        write_run,  # OnnxArtifact -> Run
    ]


def write_run(artifact: OnnxArtifact, job: ExportJob) -> Run:
    return artifact.writer.write_run(artifact.files, artifact.supporting_files)


def run_stages(stages: Sequence[Stage], source: object, job: ExportJob) -> Run:
    artifact: Any = source
    for stage in stages:
        artifact = stage(artifact, job)
    return artifact
