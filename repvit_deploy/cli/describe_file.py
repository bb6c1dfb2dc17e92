"""A summary of an exported file's metadata."""

from repvit_deploy.cli.formatting import format_names, format_shape
from repvit_deploy.core.errors import escape_newlines
from repvit_deploy.core.metadata import ModelMetadata, NmsMetadata, OutputMetadata
from repvit_deploy.core.spec import format_count

_MAX_COLUMN_NAMES = 9


def describe_metadata(metadata: ModelMetadata) -> list[str]:
    image = metadata.input
    layout = f"{image.dtype} {format_shape(image.shape)}, {image.layout}, {image.channel_order.upper()}"
    lines = [f"Input '{image.name}': {layout}", f"  To prepare it: {_format_preprocessing(metadata)}"]
    for output in metadata.outputs:
        lines += _describe_output(output)
    if metadata.nms:
        lines.append(_format_nms(metadata.nms))
    if metadata.class_names:
        lines.append(f"Classes: {format_names(metadata.class_names)}")
    if metadata.original_class_indices:
        indices = format_names([str(index) for index in metadata.original_class_indices])
        lines.append(f"Indices among the checkpoint's {metadata.original_class_count} classes: {indices}")
    return lines


def _format_preprocessing(metadata: ModelMetadata) -> str:
    """Return the preprocessing steps that the caller of the model has to apply."""
    resize = metadata.resize
    normalization = metadata.normalization
    steps = [] if resize.in_graph else [resize.summary]
    if not normalization.in_graph:
        steps.append(f"divide by {normalization.divide_by}")
        if any(normalization.mean) or set(normalization.std) != {1}:
            steps.append(f"subtract {list(normalization.mean)}, and divide by {list(normalization.std)}")
    if not steps:
        return f"nothing: the graph letterboxes each frame to {format_shape(resize.size)}"
    return "; ".join(steps)


def _describe_output(output: OutputMetadata) -> list[str]:
    lines = [f"Output '{escape_newlines(output.name)}': {output.dtype} {format_shape(output.shape)}, {output.meaning}"]
    if output.columns and output.units:
        column_names = format_names(output.columns, _MAX_COLUMN_NAMES)
        lines.append(f"  Along axis {output.column_axis}: {column_names}; in {output.units}")
    if output.scores:
        lines[-1] += f"; scores are {output.scores}"
    return lines


def _format_nms(nms: NmsMetadata) -> str:
    thresholds = f"scores over {nms.conf:g}, {nms.overlap} {nms.iou:g} within a class, at most {nms.max_det} boxes"
    name = "Fast NMS" if nms.algorithm == "fast" else "NMS"
    if not nms.in_graph:
        return f"{name} is left to you ({thresholds}); --nms puts it in the graph"
    limits = []
    if nms.candidates:
        limits.append(f"the best {nms.candidates} candidates")
    if nms.rounds:
        limits.append(format_count(nms.rounds, "round"))
    text = f"{name} is in the graph: {thresholds}"
    return f"{text}; limited to {' and '.join(limits)}" if limits else text
