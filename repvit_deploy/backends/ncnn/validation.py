"""The options and models that NCNN cannot express."""

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.export import ExportOptions
from repvit_deploy.core.spec import DEFAULT_HEAD_OPTION, Axis, ModelSpec
from repvit_deploy.tasks.decoders import create_decoder

_TOP_K_HEAD = "a top-k head, such as --head nms-free"
_UNSUPPORTED_REASONS = {
    "--dynamic": "pnnx fixes the shapes in the graph. Export each --imgsz that you need",
    "--batch": "the model takes one image at a time. Use --batch 1",
    "--nms": "NCNN has no TopK layer. Predictor and YOLO() apply NMS to the raw output",
    "--frame": "the model takes a float image of its own size. Predictor and YOLO() resize the frames",
    "--input uint8": "NCNN has no uint8 tensors. Mat::from_pixels converts an image",
    "--triton": "Triton has no NCNN backend",
    _TOP_K_HEAD: "NCNN has no TopK layer. For YOLO26, use --head raw",
}


def check_options(options: ExportOptions) -> None:
    _reject_features(
        {
            "--dynamic": bool(options.dynamic),
            "--batch": options.batch not in (None, 1),
            "--nms": options.nms,
            "--frame": options.frame is not None,
            "--input uint8": options.input == "uint8",
            "--triton": options.triton is not None,
            _TOP_K_HEAD: options.head not in (None, DEFAULT_HEAD_OPTION),
        }
    )


def check_model(spec: ModelSpec, dynamic: tuple[Axis, ...]) -> None:
    """Check the settings that a run, a checkpoint or an ONNX file supplies without an option."""
    decoder = create_decoder(spec)
    _reject_features(
        {
            "--dynamic": bool(dynamic),
            "--batch": spec.batch != 1,
            "--nms": decoder.has_nms,
            "--frame": spec.letterbox is not None,
            "--input uint8": spec.channel_order is not None,
            _TOP_K_HEAD: decoder.has_top_k,
        }
    )


def _reject_features(is_used_by_feature: dict[str, bool]) -> None:
    lines = [
        f"--target ncnn does not support {feature}: {_UNSUPPORTED_REASONS[feature]}."
        for feature, is_used in is_used_by_feature.items()
        if is_used
    ]
    if lines:
        raise UserError("\n".join(lines))
