"""`--nms`: add the NMS of `tasks.nms`, with a fixed output shape, after a raw head.

The anchors above the confidence threshold are gathered in descending score order. Then either the NonMaxSuppression
operator or the matrix form selects among them. The matrix form is needed because TensorRT-RTX lacks the operator, and
the operator does not support rotated boxes. It sets M[i, j] = 1 where i outranks j, has its class and overlaps it.

One round computes keep = confident and not (keep @ M). The first round is Fast NMS, and the fixed point is greedy NMS.
Successive rounds give a subset and a superset of that fixed point in turn. The intersection of two successive rounds
therefore holds only boxes that greedy NMS retains, even if the iteration has not converged.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.onnx_passes.editor import GraphEditor
from repvit_deploy.onnx_passes.queries import get_dimensions
from repvit_deploy.tasks.boxes import MIN_UNION_AREA, PROBIOU_EPSILON
from repvit_deploy.tasks.nms import ROTATED_CLASS_OFFSET, get_fp32_threshold
from repvit_deploy.tasks.registry import create_detection_task

_THRESHOLD_NAME = "nms/conf"
_BOX_COLUMN_COUNT = 4
_MAX_SORT_KEY = 2**30  # avoids an overflow, since OpenVINO computes INT64 tensors in INT32


def add_nms(
    model: ir.Model,
    spec: ModelSpec,
    static_shapes: bool,
    has_stable_top_k: bool = True,
    has_inclusive_nms_threshold: bool = False,
) -> ir.Model:
    """Return a copy of `model` with NMS on its first output. With `static_shapes`, no shape depends on the data.

    The last two parameters describe the runtime, as the attributes of `Backend` with the same names do.
    """
    editor = GraphEditor(model, "nms")
    raw_output = editor.graph.outputs[0]
    assert raw_output.shape is not None
    batch_size = raw_output.shape[0]
    _, column_count, anchor_count = get_dimensions(raw_output)
    builder = _NmsBuilder(editor, spec, column_count, has_stable_top_k, has_inclusive_nms_threshold)
    detections = builder.add_detections(raw_output, anchor_count, static_shapes)
    editor.graph.outputs[0] = detections
    nms_model = editor.build_model()
    detections.shape = ir.Shape([batch_size, spec.nms.max_det, builder.output_column_count])
    return nms_model


def replace_confidence_threshold(model: ir.Model, conf: float) -> ir.Model:
    """Return a copy of `model`, a result of `add_nms`, with the confidence threshold `conf`."""
    updated_model = model.clone()
    threshold = ir.tensor(np.array(conf, np.float32), name=_THRESHOLD_NAME)
    updated_model.graph.initializers[_THRESHOLD_NAME].const_value = threshold
    return updated_model


class _NmsBuilder:
    """Adds the NMS nodes. Until the final transpose, tensors have the layout batch x columns x candidates."""

    def __init__(
        self,
        editor: GraphEditor,
        spec: ModelSpec,
        column_count: int,
        has_stable_top_k: bool,
        has_inclusive_nms_threshold: bool,
    ) -> None:
        self._editor = editor
        self._settings = spec.nms
        self._iou_threshold = get_fp32_threshold(spec.nms.iou)
        self._has_stable_top_k = has_stable_top_k
        self._has_inclusive_nms_threshold = has_inclusive_nms_threshold
        self._class_count = spec.class_count
        self._has_rotated_boxes = create_detection_task(spec).has_rotated_boxes
        self._column_count = column_count
        self._extra_column_count = column_count - _BOX_COLUMN_COUNT - self._class_count
        self.output_column_count = _BOX_COLUMN_COUNT + 2 + self._extra_column_count  # box, score, class, extras
        self._threshold = editor.add_constant(spec.nms.conf, np.float32)
        self._threshold.name = _THRESHOLD_NAME

    def add_detections(self, raw_output: ir.Value, anchor_count: int, static_shapes: bool) -> ir.Value:
        """Return the detections, batch x max_det x columns. An `anchor_count` of 0 means a dynamic axis."""
        add_node = self._add_node
        scores, candidates = self._add_top_candidates(raw_output, anchor_count, static_shapes)
        class_ids = add_node("ArgMax", self._add_slice(candidates, _BOX_COLUMN_COUNT, self._class_count), axis=1)
        if self._has_rotated_boxes:
            boxes = self._add_slice(candidates, 0, _BOX_COLUMN_COUNT)
        else:
            boxes = self._add_corner_boxes(candidates)
        if self._has_rotated_boxes:
            keep_mask = self._add_fast_nms(candidates, scores, class_ids)
        elif self._settings.rounds is None:
            keep_mask = self._add_operator_nms(boxes, scores, class_ids)
        else:
            keep_mask = self._add_matrix_nms(boxes, scores, class_ids, self._settings.rounds)

        columns = [boxes, scores, self._add_float_cast(class_ids)]
        if self._extra_column_count > 0:
            first_extra_column = _BOX_COLUMN_COUNT + self._class_count
            columns.append(self._add_slice(candidates, first_extra_column, self._extra_column_count))
        max_det = self._settings.max_det
        # The reversed cumulative sum of the mask has the order of the scores, without ties.
        sort_keys = scores if self._has_stable_top_k else self._add_cumulative_sum(keep_mask, reverse=1)
        masked_keys = self._add_padding(add_node("Mul", sort_keys, keep_mask), max_det)
        top_keys, top_indices = self._editor.add_top_k(masked_keys, self._editor.add_int64_constant(max_det))
        padded_candidates = self._add_padding(add_node("Concat", *columns, axis=1), max_det)
        detections = self._add_gather(padded_candidates, top_indices, self.output_column_count)
        masked_detections = add_node("Where", add_node("Greater", top_keys, 0), detections, 0)
        return add_node("Transpose", masked_detections, perm=[0, 2, 1])

    def _add_top_candidates(
        self, raw_output: ir.Value, anchor_count: int, static_shapes: bool
    ) -> tuple[ir.Value, ir.Value]:
        """Return the scores and the columns of the highest-scoring anchors, in descending score order."""
        add_int64_constant = self._editor.add_int64_constant
        max_candidates = self._settings.candidates
        if static_shapes and not anchor_count:  # A small input may have fewer anchors than `max_candidates`.
            raw_output = self._add_padding(raw_output, max_candidates or 0)
        class_scores = self._add_slice(raw_output, _BOX_COLUMN_COUNT, self._class_count)
        anchor_scores = self._add_node("ReduceMax", class_scores, add_int64_constant(1))
        if static_shapes:
            candidate_count = add_int64_constant(max_candidates or anchor_count)
        else:
            candidate_count = self._add_candidate_count(anchor_scores)
        scores, indices = self._editor.add_top_k(anchor_scores, candidate_count)
        if not self._has_stable_top_k:
            indices = self._add_stable_order(
                scores, indices, self._add_node("Shape", anchor_scores, start=2), candidate_count
            )
            scores = self._add_gather(anchor_scores, indices, 1)
        return scores, self._add_gather(raw_output, indices, self._column_count)

    def _add_stable_order(
        self, scores: ir.Value, indices: ir.Value, anchor_count: ir.Value, candidate_count: ir.Value
    ) -> ir.Value:
        """Reorder the anchor `indices` of the descending `scores`, so that they ascend among equal scores."""
        add_node = self._add_node
        add_int64_constant = self._editor.add_int64_constant
        shifted_scores = add_node("Pad", scores, add_int64_constant(0, 0, 1, 0, 0, 0))
        previous_scores = add_node("Slice", shifted_scores, *map(add_int64_constant, (0, -1, 2)))
        ranks = self._add_cumulative_sum(
            add_node("Cast", add_node("Less", scores, previous_scores), to=ir.DataType.INT64)
        )
        max_rank = add_node("Div", add_int64_constant(_MAX_SORT_KEY), anchor_count)
        sort_keys = add_node("Add", add_node("Mul", add_node("Min", ranks, max_rank), anchor_count), indices)
        _, order = self._editor.add_top_k(add_node("Neg", sort_keys), candidate_count)
        return add_node("GatherElements", indices, order, axis=2)

    def _add_candidate_count(self, anchor_scores: ir.Value) -> ir.Value:
        """Count the anchors above the threshold in each image. Return the maximum over the batch, at least 1."""
        add_node = self._add_node
        add_int64_constant = self._editor.add_int64_constant
        confident_mask = add_node("Cast", add_node("Greater", anchor_scores, self._threshold), to=ir.DataType.INT64)
        counts = add_node("ReduceSum", confident_mask, add_int64_constant(2), keepdims=0)
        max_count = add_node("ReduceMax", counts, add_int64_constant(0), keepdims=0)
        candidate_count = add_node("Max", max_count, add_int64_constant(1))
        if self._settings.candidates:
            return add_node("Min", candidate_count, add_int64_constant(self._settings.candidates))
        return candidate_count

    def _add_corner_boxes(self, candidates: ir.Value) -> ir.Value:
        half_sizes = self._add_node("Mul", self._add_slice(candidates, 2, 2), 0.5)
        top_left = self._add_node("Sub", self._add_slice(candidates, 0, 2), half_sizes)
        bottom_right = self._add_node("Add", self._add_slice(candidates, 0, 2), half_sizes)
        return self._add_node("Concat", top_left, bottom_right, axis=1)

    def _add_collapsed_boxes(self, corner_boxes: ir.Value) -> ir.Value:
        """Give inverted boxes an area of 0, so that they overlap nothing. The operator would swap their corners."""
        top_left = self._add_slice(corner_boxes, 0, 2)
        bottom_right = self._add_node("Max", top_left, self._add_slice(corner_boxes, 2, 2))
        return self._add_node("Concat", top_left, bottom_right, axis=1)

    def _add_operator_nms(self, corner_boxes: ir.Value, scores: ir.Value, class_ids: ir.Value) -> ir.Value:
        """Return the keep mask that NonMaxSuppression computes."""
        add_node = self._add_node
        editor = self._editor
        all_class_ids = editor.add_constant(np.arange(self._class_count).reshape(1, -1, 1), np.int64)
        class_scores = add_node("Where", add_node("Equal", class_ids, all_class_ids), scores, -1)
        # OpenVINO's operator retains a score that equals the threshold, so the threshold is applied here.
        class_scores = add_node("Where", add_node("Greater", scores, self._threshold), class_scores, -1)
        boxes = add_node("Transpose", self._add_collapsed_boxes(corner_boxes), perm=[0, 2, 1])
        max_det = editor.add_int64_constant(self._settings.max_det)
        iou_threshold = np.float32(self._iou_threshold)
        if self._has_inclusive_nms_threshold:
            iou_threshold = np.nextafter(iou_threshold, np.float32(1))
        # Each row is an image index, a class index and a candidate index.
        selected_indices = add_node("NonMaxSuppression", boxes, class_scores, max_det, float(iou_threshold), 0)
        selected_count = add_node("Shape", selected_indices, end=1)
        ones = add_node("ConstantOfShape", selected_count, value=ir.tensor(np.ones(1, np.float32)))
        zeros = add_node("Mul", scores, 0)
        mask_indices = add_node("Mul", selected_indices, editor.add_int64_constant(1, 0, 1))
        return add_node("ScatterND", zeros, mask_indices, ones)

    def _add_matrix_nms(
        self, corner_boxes: ir.Value, scores: ir.Value, class_ids: ir.Value, round_count: int
    ) -> ir.Value:
        """Return the keep mask of greedy NMS, without the boxes that `round_count` rounds leave undecided."""
        same_class_mask = self._add_pairwise("Equal", self._add_float_cast(class_ids))
        conflict_mask = self._add_node("And", self._add_overlap_mask(corner_boxes), same_class_mask)
        suppression_matrix = self._add_suppression_matrix(conflict_mask)
        confident_mask = self._add_confident_mask(scores)
        keep_mask = confident_mask
        for _ in range(round_count):
            keep_mask = self._add_round(confident_mask, keep_mask, suppression_matrix)
        return self._add_round(keep_mask, keep_mask, suppression_matrix)  # the intersection with the next round

    def _add_fast_nms(self, candidates: ir.Value, scores: ir.Value, class_ids: ir.Value) -> ir.Value:
        """Return the keep mask of Fast NMS on rotated boxes."""
        suppression_matrix = self._add_suppression_matrix(self._add_rotated_overlap_mask(candidates, class_ids))
        confident_mask = self._add_confident_mask(scores)
        return self._add_round(confident_mask, confident_mask, suppression_matrix)

    def _add_confident_mask(self, scores: ir.Value) -> ir.Value:
        return self._add_float_cast(self._add_node("Greater", scores, self._threshold))

    def _add_suppression_matrix(self, conflict_mask: ir.Value) -> ir.Value:
        diagonal_offset = self._editor.add_constant(1, np.int64)
        return self._add_node("Trilu", self._add_float_cast(conflict_mask), diagonal_offset, upper=1)

    def _add_round(self, candidate_mask: ir.Value, suppressor_mask: ir.Value, suppression_matrix: ir.Value) -> ir.Value:
        """Return `candidate_mask` without the boxes that a box in `suppressor_mask` suppresses."""
        suppressor_counts = self._add_node("MatMul", suppressor_mask, suppression_matrix)
        return self._add_node("Relu", self._add_node("Sub", candidate_mask, suppressor_counts))

    def _add_overlap_mask(self, corner_boxes: ir.Value) -> ir.Value:
        """Return a mask of the box pairs whose IoU exceeds the IoU threshold. An inverted box overlaps nothing."""
        add_node = self._add_node
        add_pairwise = self._add_pairwise
        x1, y1, x2, y2 = (self._add_slice(corner_boxes, index) for index in range(4))
        widths = add_node("Relu", add_node("Sub", add_pairwise("Min", x2), add_pairwise("Max", x1)))
        # A negative height needs no Relu: unions are positive, so the IoU is then at most 0.
        heights = add_node("Sub", add_pairwise("Min", y2), add_pairwise("Max", y1))
        intersections = add_node("Mul", widths, heights)
        areas = add_node("Max", add_node("Mul", add_node("Sub", x2, x1), add_node("Sub", y2, y1)), MIN_UNION_AREA)
        unions = add_node("Sub", add_pairwise("Add", areas), intersections)
        return add_node("Greater", add_node("Div", intersections, unions), self._iou_threshold)

    def _add_rotated_overlap_mask(self, candidates: ir.Value, class_ids: ir.Value) -> ir.Value:
        """Return a mask of the box pairs whose ProbIoU exceeds the IoU threshold. See `compute_rotated_overlaps`."""
        add_node = self._add_node
        add_pairwise = self._add_pairwise
        add_product = self._add_product
        add_square = self._add_square
        class_offsets = add_product(self._add_float_cast(class_ids), ROTATED_CLASS_OFFSET)
        dx, dy = (
            add_pairwise("Sub", add_node("Add", self._add_slice(candidates, index), class_offsets)) for index in (0, 1)
        )
        covariance = self._add_covariance(candidates)
        xx, yy, xy = (add_pairwise("Add", entry) for entry in covariance)
        determinant = self._add_determinant(xx, yy, xy)
        divisor = add_node("Add", determinant, PROBIOU_EPSILON)
        diagonal_term = add_node("Add", add_product(xx, add_square(dy)), add_product(yy, add_square(dx)))
        cross_term = add_product(add_node("Div", add_product(xy, dx, dy), divisor), 2)
        mahalanobis_squared = add_node("Sub", add_node("Div", diagonal_term, divisor), cross_term)
        root_determinants = add_node("Sqrt", add_node("Relu", self._add_determinant(*covariance)))
        root_product = add_node("Add", add_pairwise("Mul", add_product(root_determinants, 2)), PROBIOU_EPSILON)
        determinant_ratio = add_node("Add", add_node("Div", determinant, root_product), PROBIOU_EPSILON)
        doubled_distance = add_node("Add", add_product(mahalanobis_squared, 0.5), add_node("Log", determinant_ratio))
        max_distance = -math.log(1 - (1 - self._settings.iou) ** 2)  # the Bhattacharyya distance at the threshold
        return add_node("Less", doubled_distance, 2 * max_distance)

    def _add_covariance(self, candidates: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Return the entries xx, yy and xy of the covariance matrix of each rotated box."""
        add_node = self._add_node
        add_product = self._add_product
        width_variance, height_variance = (
            add_node("Div", self._add_square(self._add_slice(candidates, index)), 12) for index in (2, 3)
        )
        angle = self._add_slice(candidates, self._column_count - 1)
        cos, sin = add_node("Cos", angle), add_node("Sin", angle)
        cos_squared, sin_squared = self._add_square(cos), self._add_square(sin)
        return (
            add_node("Add", add_product(width_variance, cos_squared), add_product(height_variance, sin_squared)),
            add_node("Add", add_product(width_variance, sin_squared), add_product(height_variance, cos_squared)),
            add_product(add_node("Sub", width_variance, height_variance), cos, sin),
        )

    def _add_determinant(self, xx: ir.Value, yy: ir.Value, xy: ir.Value) -> ir.Value:
        return self._add_node("Sub", self._add_product(xx, yy), self._add_square(xy))

    def _add_square(self, values: ir.Value) -> ir.Value:
        return self._add_product(values, values)

    def _add_node(self, operator: str, *inputs: ir.Value | float, **attributes: Any) -> ir.Value:
        """Add a node. A number in `inputs` becomes an FP32 constant."""
        values = [
            value if isinstance(value, ir.Value) else self._editor.add_constant(value, np.float32) for value in inputs
        ]
        return self._editor.add_node(operator, *values, **attributes)

    def _add_product(self, product: ir.Value, *factors: ir.Value | float) -> ir.Value:
        for factor in factors:
            product = self._add_node("Mul", product, factor)
        return product

    def _add_pairwise(self, operator: str, values: ir.Value) -> ir.Value:
        """Apply the binary `operator` to every pair of candidates in the single column `values`."""
        return self._add_node(operator, self._add_node("Transpose", values, perm=[0, 2, 1]), values)

    def _add_slice(self, values: ir.Value, first_column: int, column_count: int = 1) -> ir.Value:
        start = self._editor.add_int64_constant(first_column)
        end = self._editor.add_int64_constant(first_column + column_count)
        return self._add_node("Slice", values, start, end, self._editor.add_int64_constant(1))

    def _add_cumulative_sum(self, values: ir.Value, reverse: int = 0) -> ir.Value:
        return self._add_node("CumSum", values, self._editor.add_constant(2, np.int64), reverse=reverse)

    def _add_float_cast(self, values: ir.Value) -> ir.Value:
        return self._add_node("Cast", values, to=ir.DataType.FLOAT)

    def _add_padding(self, values: ir.Value, candidate_count: int) -> ir.Value:
        return self._add_node("Pad", values, self._editor.add_int64_constant(0, 0, 0, 0, 0, candidate_count))

    def _add_gather(self, values: ir.Value, indices: ir.Value, column_count: int) -> ir.Value:
        expanded_indices = self._add_node("Expand", indices, self._editor.add_int64_constant(1, column_count, 1))
        return self._add_node("GatherElements", values, expanded_indices, axis=2)
