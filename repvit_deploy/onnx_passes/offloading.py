"""Passes that move per-element work from the host into a loaded graph, without changing the predictions."""

import numpy as np
import onnx_ir as ir

from repvit_deploy.core.spec import Preprocessing
from repvit_deploy.onnx_passes.editor import GraphEditor
from repvit_deploy.onnx_passes.queries import get_dimensions

_BOX_COLUMN_COUNT = 4


def add_uint8_input(model: ir.Model, preprocessing: Preprocessing, channel_count: int) -> ir.Model:
    """Return a copy of `model`, whose input is normalized NCHW FP32, that takes NHWC uint8: BGR for 3 channels."""
    editor = GraphEditor(model, "normalization")
    add_node = editor.add_node
    graph_input = editor.graph.inputs[0]
    assert graph_input.shape is not None
    batch_size, _, height, width = graph_input.shape

    def add_channel_constant(values: tuple[float, ...]) -> ir.Value:
        return editor.add_constant(np.reshape(values, (-1, 1, 1)), np.float32)

    def add_normalization(pixels: ir.Value) -> ir.Value:
        images = add_node("Transpose", add_node("Cast", pixels, to=ir.DataType.FLOAT), perm=[0, 3, 1, 2])
        if channel_count == 3:
            images = add_node("Gather", images, editor.add_int64_constant(2, 1, 0), axis=1)
        images = add_node("Div", images, editor.add_constant(255, np.float32))
        if any(preprocessing.mean):
            images = add_node("Sub", images, add_channel_constant(preprocessing.mean))
        if set(preprocessing.std) != {1}:
            images = add_node("Div", images, add_channel_constant(preprocessing.std))
        return images

    editor.insert_after(graph_input, add_normalization)
    uint8_model = editor.build_model()
    graph_input.type = ir.TensorType(ir.DataType.UINT8)
    graph_input.shape = ir.Shape([batch_size, height, width, channel_count])
    return uint8_model


def add_anchor_selection(model: ir.Model, class_count: int, selected_count: int) -> ir.Model:
    """Return a copy of `model` whose raw output has only the `selected_count` anchors with the best scores.

    They keep their order, so that NMS breaks ties as it does on all anchors, even if the runtime's TopK is unstable.
    A new last output has their indices, batch x 1 x `selected_count`.
    """
    editor = GraphEditor(model, "selection")
    add_node = editor.add_node
    add_int64_constant = editor.add_int64_constant
    raw_output = editor.graph.outputs[0]
    assert raw_output.shape is not None
    batch_size = raw_output.shape[0]
    column_count = get_dimensions(raw_output)[1]
    start, end, axis = map(add_int64_constant, (_BOX_COLUMN_COUNT, _BOX_COLUMN_COUNT + class_count, 1))
    best_scores = add_node("ReduceMax", add_node("Slice", raw_output, start, end, axis), axis)
    _, indices = editor.add_top_k(best_scores, add_int64_constant(selected_count))
    negated_indices = add_node("Neg", add_node("Cast", indices, to=ir.DataType.FLOAT))
    sorted_negated_indices, _ = editor.add_top_k(negated_indices, add_int64_constant(selected_count))
    ascending_indices = add_node("Cast", add_node("Neg", sorted_negated_indices), to=ir.DataType.INT64)
    column_indices = add_node("Expand", ascending_indices, add_int64_constant(1, column_count, 1))
    editor.graph.outputs[0] = selected_output = add_node("GatherElements", raw_output, column_indices, axis=2)
    selection_model = editor.build_model()
    selected_output.shape = ir.Shape([batch_size, column_count, selected_count])
    ascending_indices.type = ir.TensorType(ir.DataType.INT64)
    ascending_indices.shape = ir.Shape([batch_size, 1, selected_count])
    selection_model.graph.outputs.append(ascending_indices)
    return selection_model
