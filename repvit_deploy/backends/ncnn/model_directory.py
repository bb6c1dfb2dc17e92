"""An NCNN model on disk: the graph (`*.param`), the weights (`*.bin`), and metadata in the layout of Ultralytics."""

import ast
from dataclasses import dataclass
from pathlib import Path

from repvit_deploy.core.directories import CHECKSUMS_FILENAME, has_sha256, read_checksums
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import Precision, parse_size

DIRECTORY_SUFFIX = "_ncnn_model"  # YOLO() recognizes the format by it
GRAPH_SUFFIX = ".param"
GRAPH_FILENAME = "model.ncnn.param"
WEIGHTS_FILENAME = "model.ncnn.bin"
METADATA_FILENAME = "metadata.yaml"
OUTPUT_SHAPES_KEY = "output_shapes"


@dataclass(frozen=True)
class ModelDirectory:
    graph_path: Path
    weights_path: Path
    metadata: dict[str, str]  # as in an ONNX file: a list or a mapping is a Python literal

    @property
    def precision(self) -> Precision:
        export_arguments = ast.literal_eval(self.metadata.get("args", "{}"))
        is_ultralytics_fp16 = export_arguments.get("half") or export_arguments.get("quantize") == 16
        return "fp16" if is_ultralytics_fp16 or self.metadata.get("precision") == "fp16" else "fp32"

    @property
    def input_shape(self) -> tuple[int, ...]:
        """NCHW. The graph does not store it, so the height and width are 0 without metadata."""
        size = parse_size(ast.literal_eval(self.metadata["imgsz"])) if "imgsz" in self.metadata else (0, 0)
        return 1, int(self.metadata.get("channels", 3)), *size

    @property
    def output_shapes(self) -> list[list[int]] | None:
        """The shapes in the ONNX file, with the batch axis. None for the model of another exporter."""
        return ast.literal_eval(self.metadata.get(OUTPUT_SHAPES_KEY, "None"))


def list_graph_files(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"[!.]*{GRAPH_SUFFIX}"))  # macOS adds a hidden `._*` file for each file that it copies


def open_model_directory(directory: Path) -> ModelDirectory:
    """Raise `UserError` unless `directory` has one graph and its weights, and both match its checksums, if any."""
    if not directory.is_dir():
        raise UserError(f"{directory} is a file. An NCNN model is the directory with the *.param and *.bin files.")
    graph_paths = list_graph_files(directory)
    if len(graph_paths) != 1:
        raise UserError(f"{directory} must contain one *{GRAPH_SUFFIX} file, and contains {len(graph_paths)}.")
    graph_path = graph_paths[0]
    weights_path = graph_path.with_suffix(".bin")
    if not weights_path.is_file():
        raise UserError(f"{weights_path} does not exist. Copy the whole directory.")
    checksums = read_checksums(directory)
    for path in (graph_path, weights_path):
        if path.name in checksums and not has_sha256(path, checksums[path.name]):
            raise UserError(
                f"{path} has changed since it was verified. Copy or export the model again. "
                f"If you changed it on purpose, delete {CHECKSUMS_FILENAME}."
            )
    return ModelDirectory(graph_path, weights_path, _read_metadata(directory / METADATA_FILENAME))


def serialize_metadata(metadata: dict[str, str]) -> bytes:
    import yaml

    # ASCII, with escapes: Ultralytics' reader deletes some Unicode characters from the text.
    return yaml.safe_dump(metadata, allow_unicode=False).encode()


def _read_metadata(path: Path) -> dict[str, str]:
    import yaml

    if not path.is_file():
        return {}
    metadata = yaml.safe_load(path.read_bytes()) or {}
    if not isinstance(metadata, dict):
        raise UserError(f"{path} must contain a mapping, and contains a {type(metadata).__name__}.")
    return {str(key): str(value) for key, value in metadata.items()}


def list_layer_types(graph_text: str) -> list[str]:
    """Return the distinct layer types of a `*.param` file. Each line after the two header lines starts with one."""
    return list(dict.fromkeys(line.split()[0] for line in graph_text.splitlines()[2:] if line.strip()))
