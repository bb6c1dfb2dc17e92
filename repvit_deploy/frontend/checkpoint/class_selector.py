"""Select the classes of `--classes` from the outputs of the unmodified model, which is the reference of an export."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from repvit_deploy.core.class_list import ClassList, resolve_class_list
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.tasks.class_selection import find_score_layout
from repvit_deploy.tasks.decoders import get_decoder_class

_SUM_TOLERANCE = 1e-4

type Normalization = Literal["softmax", "log_softmax"]


class ClassSelector(nn.Module):
    """Selects `columns` along `axis`. A classifier's `normalization` is then applied to the retained classes only."""

    columns: Tensor

    def __init__(self, axis: int, columns: list[int], normalization: Normalization | None) -> None:
        super().__init__()
        self.axis = axis
        self.normalization = normalization
        self.register_buffer("columns", torch.tensor(columns))

    def forward(self, predictions: Tensor) -> Tensor:
        selected = predictions.index_select(self.axis, self.columns)
        if torch.compiler.is_exporting():  # `push_selection_into_layers` moves the selection ahead of the softmax
            return selected
        if self.normalization == "softmax":
            return selected / selected.sum(self.axis, keepdim=True)
        if self.normalization == "log_softmax":
            return selected.log_softmax(self.axis)
        return selected


def select_classes(
    spec: ModelSpec, class_list: ClassList, outputs: Sequence[Tensor]
) -> tuple[ModelSpec, ClassSelector]:
    """Return the spec with only the classes of `class_list`, and their selector. `outputs` are those of `spec`."""
    layout = find_score_layout(spec)
    if layout is None:
        hint = " If they are class scores, add --task classify." if spec.class_count and not spec.is_detector else ""
        raise UserError(
            f"--classes needs a score for each class, and the outputs of this model's '{spec.head}' head "
            f"are {get_decoder_class(spec.head).layout_summary}.{hint}"
        )
    if len(spec.class_names) not in (0, spec.class_count):
        raise UserError(
            f"--classes needs one name for each class: the checkpoint has {len(spec.class_names)} names "
            f"for {spec.class_count} classes. Correct `names` in the checkpoint."
        )
    class_ids = resolve_class_list(class_list, spec.class_names, spec.class_count)
    if not spec.is_detector and len(class_ids) < 2:
        raise UserError("--classes needs at least two classes for a classifier, which compares their scores.")
    scores = outputs[-1] if get_decoder_class(spec.head).has_pre_top_k_output else outputs[0]
    columns = layout.list_retained_columns(scores.shape[layout.axis], spec.class_count, class_ids)
    normalization = None if spec.is_detector else _infer_normalization(scores)
    return spec.select_classes(class_ids), ClassSelector(layout.axis, columns, normalization)


def _infer_normalization(scores: Tensor) -> Normalization | None:
    if scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < _SUM_TOLERANCE:
        return "softmax"
    return "log_softmax" if scores.logsumexp(1).abs().max() < _SUM_TOLERANCE else None
