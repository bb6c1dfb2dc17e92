"""--classes on the captured graph: each kind of head loses rows, and retains the scores of the original."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from repvit_deploy.core.errors import CheckFailed, UserError
from repvit_deploy.core.spec import ModelSpec, ignore_progress
from repvit_deploy.frontend.checkpoint.model import LoadedModel
from repvit_deploy.frontend.graph import selection_pushdown
from repvit_deploy.frontend.graph.matchers import match_layer
from repvit_deploy.workflows.export.context import ExportContext

NAMES = ("person", "car", "cat", "dog", "bird", "cow", "bus")


class Head(nn.Module):
    """Applies `decode` to one convolution of `channel_count` outputs."""

    def __init__(self, channel_count, decode):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(3, channel_count, 4, 4), nn.BatchNorm2d(channel_count))
        nn.init.uniform_(self.conv[1].running_mean)
        self.register_buffer("scale", torch.rand(7, 1))
        self.decode = decode

    def forward(self, images):
        return self.decode(self.conv(images), self.scale)


def decode_split(features, scale):
    boxes, scores, extras = features.flatten(2).split((4, 7, 2), 1)
    return torch.cat([boxes * 8, scores.sigmoid() * scale, extras], 1)


def decode_anchors(features, scale):
    columns = features.reshape(features.shape[0], 3, 12, -1).transpose(1, 2).sigmoid()
    return torch.cat([columns[:, :4] * 8, columns[:, 4].unsqueeze(1) * columns[:, 5:]], 1).flatten(2)


def decode_objectness(features, scale):
    batch_size, _, height, width = features.shape
    rows = features.view(batch_size, 3, 12, height, width).permute(0, 1, 3, 4, 2).contiguous()
    centers, sizes, scores = rows.sigmoid().split((2, 2, 8), 4)
    return torch.cat([centers * 2, sizes**2, scores], 4).view(batch_size, -1, 12)


def decode_in_place(features, scale):
    rows = features.permute(0, 2, 3, 1).reshape(features.shape[0], -1, 12).sigmoid()
    rows[..., 0:2] = rows[..., 0:2] * 2 - 0.5
    rows[..., 2:4] = rows[..., 2:4] ** 2
    return rows


def decode_with_softmax(features, scale):
    columns = features.flatten(2)
    return torch.cat([columns[:, :4], columns[:, 4:].softmax(1)], 1)


def decode_with_best_score(features, scale):
    columns = features.flatten(2).sigmoid()
    return torch.cat([columns[:, :4], columns[:, 4:] * columns[:, 4:].amax(1, keepdim=True)], 1)


def create_model(head, channel_count, decode):
    torch.manual_seed(0)
    task = "classify" if head == "classifier" else "detect"
    spec = ModelSpec(task, (16, 16), stride=4, min_size=8, head=head, class_count=7, class_names=NAMES)
    return LoadedModel(Head(channel_count, decode).eval().requires_grad_(False), spec)


def count_rows(graph):
    return sum(layer.out_channels for layer in map(match_layer, graph.nodes) if layer)


@pytest.mark.parametrize(
    "head,channel_count,decode,classes,expected_columns,expected_row_count",
    [
        ("raw", 13, decode_split, ("dog", "person"), [0, 1, 2, 3, 7, 4, 11, 12], 8),
        ("raw", 13, decode_split, tuple(range(7)), list(range(13)), 13),
        ("raw", 13, decode_split, (1, 0, 2, 3, 4, 5, 6), [0, 1, 2, 3, 5, 4, *range(6, 13)], 13),
        ("raw", 36, decode_anchors, ("dog", "person"), [0, 1, 2, 3, 7, 4], 21),
        ("raw", 36, decode_anchors, ("bus",), [0, 1, 2, 3, 10], 18),
        ("objectness", 36, decode_objectness, (3, 0), [0, 1, 2, 3, 4, 8, 5], 21),
        ("objectness", 36, decode_in_place, (3, 0), [0, 1, 2, 3, 4, 8, 5], 21),
        ("classifier", 7, lambda features, _: features.relu().mean((2, 3)), (3, 0), [3, 0], 2),
    ],
)
def test_head_loses_rows_and_retains_scores(head, channel_count, decode, classes, expected_columns, expected_row_count):
    model = create_model(head, channel_count, decode)
    graph, _ = model.with_classes(classes).capture_graph()
    images = torch.rand(1, 3, 16, 16)
    expected = model.original_module(images).index_select(
        2 if head == "objectness" else 1, torch.tensor(expected_columns)
    )
    torch.testing.assert_close(graph.build_module()(images)[0], expected)
    assert count_rows(graph) == expected_row_count


def test_anchor_head_retains_dynamic_axes():
    model = create_model("objectness", 36, decode_objectness)
    graph, _ = model.with_classes(("dog",)).capture_graph(("batch", "size"))
    images = torch.rand(3, 3, 12, 20)
    expected = model.original_module(images)[..., [0, 1, 2, 3, 4, 8]]
    torch.testing.assert_close(graph.build_module()(images)[0], expected)


@pytest.mark.parametrize("normalize", [torch.softmax, torch.log_softmax])
def test_classifier_softmax_covers_only_retained_classes(normalize):
    model = create_model("classifier", 7, lambda features, _: normalize(features.mean((2, 3)), 1))
    selected_model = model.with_classes(("dog", "person"))
    graph, _ = selected_model.capture_graph()
    images = torch.rand(1, 3, 16, 16)
    expected = normalize(model.original_module.conv(images).mean((2, 3))[:, [3, 0]], 1)
    torch.testing.assert_close(graph.build_module()(images)[0], expected)
    torch.testing.assert_close(selected_model.module(images)[0], expected)
    assert count_rows(graph) == 2


@pytest.mark.parametrize("decode,operator_name", [(decode_with_softmax, "softmax"), (decode_with_best_score, "amax")])
def test_operator_that_mixes_classes_is_rejected_by_name(decode, operator_name):
    with pytest.raises(UserError, match=f"'{operator_name}' in .* needs the scores of all classes"):
        create_model("raw", 11, decode).with_classes(("dog",)).capture_graph()


def test_single_class_of_classifier_is_rejected():
    with pytest.raises(UserError, match="at least two classes"):
        create_model("classifier", 7, lambda features, _: features.mean((2, 3))).with_classes(("dog",))


def test_wrong_name_count_is_rejected():
    model = create_model("raw", 13, decode_split)
    with pytest.raises(UserError, match="3 names for 7 classes"):
        replace(model, spec=replace(model.spec, class_names=NAMES[:3])).with_classes((5,))


def test_head_without_class_scores_is_rejected():
    with pytest.raises(UserError, match="'end-to-end' head"):
        create_model("end-to-end", 13, decode_split).with_classes(("dog",))


def test_verification_rejects_rows_of_another_class(monkeypatch):
    model = create_model("raw", 36, decode_anchors).with_classes(("dog",))
    assert ExportContext(model, "auto", None, ignore_progress, "").get_verified_graph().float64_check.passed
    plan_selection = selection_pushdown.plan_selection

    def plan_neighboring_row(graph, node, selection):
        if match_layer(node):  # the score of the last anchor is that of the next class
            selection = selection._replace(indices=(*selection.indices[:-1], selection.indices[-1] + 1))
        return plan_selection(graph, node, selection)

    monkeypatch.setattr(selection_pushdown, "plan_selection", plan_neighboring_row)
    with pytest.raises(CheckFailed, match="scores: relative error"):
        ExportContext(model, "auto", None, ignore_progress, "").get_verified_graph()
