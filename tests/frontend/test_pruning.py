from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import LambdaModule, create_conv, create_tiny_yolo, load_model, load_onnx_graph, run_onnx, save_yolo
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from repvit_deploy import CheckFailed, UserError, export_model, predict
from repvit_deploy.core.spec import ModelSpec, ignore_progress
from repvit_deploy.data.images import generate_synthetic_image
from repvit_deploy.demo.shapes import generate_scenes
from repvit_deploy.demo.training import create_image_batch
from repvit_deploy.frontend.checkpoint.model import LoadedModel
from repvit_deploy.frontend.pruning import distillation, pruner, search
from repvit_deploy.frontend.pruning.augmentation import AugmentedBatchSampler
from repvit_deploy.frontend.pruning.budget import StepBudget
from repvit_deploy.frontend.pruning.channel_pruner import ChannelPruner
from repvit_deploy.frontend.pruning.cost_model import CostCoefficients, CostModel
from repvit_deploy.frontend.pruning.dependency_graph import build_dependency_graph
from repvit_deploy.frontend.pruning.device import disable_tf32
from repvit_deploy.frontend.pruning.distillation import Distiller
from repvit_deploy.frontend.pruning.layer_removal import bypass_layers, list_layer_removals
from repvit_deploy.frontend.pruning.losses import create_loss
from repvit_deploy.frontend.pruning.network import PrunedModel, build_pruned_graph, get_conv_weights, get_convs
from repvit_deploy.frontend.pruning.search import PruningSearch
from repvit_deploy.frontend.pruning.search_setup import build_distillation_graph
from repvit_deploy.frontend.pruning.serialization import deserialize_pruned_model, serialize_pruned_model
from repvit_deploy.frontend.pruning.teacher import Teacher
from repvit_deploy.frontend.pruning.workers import Workers

STEP_COUNT = 1000


def capture_base_graph(module, spec, dynamic_axes=()):
    graph, _ = LoadedModel(module.eval().requires_grad_(False), spec).capture_graph(dynamic_axes)
    return pruner.build_base_graph(graph, "none")


def create_channel_pruner(model):
    spec = model.spec
    loss = create_loss(spec)
    graph, _ = model.capture_graph()
    distillation_graph = build_distillation_graph(pruner.build_base_graph(graph, "auto"), loss)
    images = [generate_synthetic_image(seed, 3, spec.imgsz) for seed in range(8)]
    sampler = AugmentedBatchSampler(lambda: images, spec, 0, "cpu")
    loss.calibrate([distillation_graph.build_module()(sampler.sample_batch())])
    budget = StepBudget(STEP_COUNT, ignore_progress)
    return ChannelPruner(
        distillation_graph, loss, sampler, CostCoefficients(4, launch_cost=200_000), budget, Workers(), "cpu"
    )


def create_distiller(channel_pruner):
    graph = channel_pruner.base_graph
    teacher = Teacher(graph.build_module(), channel_pruner.sampler, Workers(), 0)
    validation_batches = teacher.create_batches([channel_pruner.sampler.sample_pixels() for _ in range(6)])
    return Distiller(graph, channel_pruner.loss, teacher, validation_batches, channel_pruner.budget, Workers(), "cpu")


def load_weights(base_graph, content):
    return build_pruned_graph(base_graph, deserialize_pruned_model(base_graph, content)).build_module()


def count_onnx_weights(path):
    return sum(value.const_value.size for value in load_onnx_graph(path).initializers.values())


# Each takes the network, a layer index, the previous value and an earlier value.
PRUNABLE_OPERATIONS = {
    "conv": lambda net, index, x, y: F.silu(net.dense[index](x)),
    "depthwise": lambda net, index, x, y: net.depthwise[index](x).relu(),
    "residual": lambda net, index, x, y: y + net.dense[index](x),
    "concat": lambda net, index, x, y: net.projection[index](torch.cat([x, y, x], 1)),
    "pool and upsample": lambda net, index, x, y: F.interpolate(F.max_pool2d(x, 2), scale_factor=2),
    "gate": lambda net, index, x, y: x * net.dense[index](y.mean((2, 3), keepdim=True)).sigmoid(),
}
FREEZING_OPERATIONS = {
    "split": lambda net, index, x, y: torch.cat(net.dense[index](x).relu().chunk(2, 1)[::-1], 1),
    "softmax over channels": lambda net, index, x, y: x.softmax(1),
    "shuffle": lambda net, index, x, y: x.unflatten(1, (2, 3)).transpose(1, 2).flatten(1, 2),
    "scale": lambda net, index, x, y: x.relu() * net.gain / 2,
    "mean over channels": lambda net, index, x, y: x - y.mean(1, keepdim=True),
}
OPERATIONS = PRUNABLE_OPERATIONS | FREEZING_OPERATIONS


@settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(0, 2), st.integers(0, 9)), min_size=2, max_size=6
    ),
    seed=st.integers(0, 99),
)
def test_removing_channels_with_zero_consumer_weights_preserves_outputs(steps, seed):
    def run_steps(net, x):
        values = [net.stem(x).relu()]
        for name, layer_index, value_index in steps:
            values.append(OPERATIONS[name](net, layer_index, values[-1], values[value_index % len(values)]))
        return net.last(values[-1].tanh())

    torch.manual_seed(seed)
    layers = {
        "dense": nn.ModuleList(create_conv(6, 6, 3) for _ in range(3)),
        "depthwise": nn.ModuleList(create_conv(6, 6, 3, groups=6) for _ in range(3)),
        "projection": nn.ModuleList(create_conv(18, 6, 1) for _ in range(3)),
    }
    net = LambdaModule(
        run_steps, stem=create_conv(3, 6), last=create_conv(6, 2), gain=nn.Parameter(torch.rand(6, 1, 1)), **layers
    )
    base_graph = capture_base_graph(net, ModelSpec("other", (8, 8), 2))
    convs = get_convs(base_graph)
    dependency_graph = build_dependency_graph(base_graph, convs)
    generator = np.random.default_rng(seed)
    pruned_ids = set()
    for group in dependency_graph.groups:
        pruned_ids.update(generator.permutation(group)[: len(group) // 2].tolist())
    masked_weights = get_conv_weights(base_graph)
    for index, layer in convs.items():
        if layer.is_dense:
            weight, _ = masked_weights[index]
            weight[:, np.isin(dependency_graph.input_ids[index], list(pruned_ids))] = 0

    masked_graph = build_pruned_graph(base_graph, PrunedModel(masked_weights))
    sliced_weights = dependency_graph.slice_weights(get_convs(masked_graph), pruned_ids)
    sliced_graph = build_pruned_graph(base_graph, PrunedModel(sliced_weights))

    images = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(sliced_graph.build_module()(images), masked_graph.build_module()(images))
    assert pruned_ids or any(name in FREEZING_OPERATIONS for name, _, _ in steps)


def test_pruner_removes_duplicate_channels_and_negligible_branch():
    def run_layers(net, x):
        x = net.second(net.first(x).relu()).relu()
        return net.last(x + 1e-5 * net.project(F.silu(net.expand(x))))

    net = LambdaModule(
        run_layers,
        first=create_conv(3, 16),
        second=create_conv(16, 8),
        expand=create_conv(8, 32),
        project=create_conv(32, 8),
        last=create_conv(8, 4),
    )
    with torch.no_grad():
        net.first.weight[8:] = 2 * net.first.weight[:8]
        net.first.bias[8:] = 2 * net.first.bias[:8]
    loaded_model = LoadedModel(net.eval().requires_grad_(False), ModelSpec("other", (32, 32), 4))
    channel_pruner = create_channel_pruner(loaded_model)

    model = channel_pruner.prune_model(channel_pruner.unpruned_model, 0.5)
    model = channel_pruner.prune_model(model, 0.25 / channel_pruner.compute_relative_cost(model))

    graph = build_pruned_graph(channel_pruner.base_graph, model)
    images = torch.rand(4, 3, 32, 32)
    assert [layer.out_channels for layer in get_convs(graph).values()] == [8, 8, 4]
    assert (graph.build_module()(images)[0] - net(images)).std() < 0.05 * net(images).std()


def test_pruner_removes_negligible_branch_that_is_larger_than_the_step():
    def run_layers(net, x):
        x = net.first(x).relu()
        return net.last(x + 1e-5 * net.project(F.silu(net.expand(x))))

    net = LambdaModule(
        run_layers, first=create_conv(3, 8), expand=create_conv(8, 4), project=create_conv(4, 8), last=create_conv(8)
    )
    channel_pruner = create_channel_pruner(
        LoadedModel(net.eval().requires_grad_(False), ModelSpec("other", (32, 32), 4))
    )

    model = channel_pruner.unpruned_model
    for _ in range(2):
        if len(model.weights) > 2:
            model = channel_pruner.prune_model(model, 0.9)

    assert [tuple(weight.shape[:2]) for weight, _ in model.weights.values()] == [(8, 3), (4, 8)]


def test_pruner_bypasses_the_layer_whose_activation_is_linear():
    net = LambdaModule(
        lambda net, x: net.last(F.max_pool2d(net.linear(net.nonlinear(net.first(x).relu()).relu()).relu(), 1)),
        first=create_conv(3, 4),
        nonlinear=create_conv(4, 4),
        linear=create_conv(4, 3, 1),
        last=create_conv(3, 2),
    )
    with torch.no_grad():
        net.linear.bias += 20  # so that its ReLU is never active
    channel_pruner = create_channel_pruner(
        LoadedModel(net.eval().requires_grad_(False), ModelSpec("other", (32, 32), 4))
    )

    model = channel_pruner.prune_model(channel_pruner.unpruned_model, 0.9)

    assert model.bypassed_indices == {2}
    assert model.weights[3][0].shape == (2, 4, 3, 3)


@pytest.mark.parametrize("dynamic_axes", [(), ("batch", "size")])
def test_bypassed_layer_is_stored_and_applies_to_dynamic_graph(dynamic_axes):
    def run_layers(net, x):
        x = net.first(x).relu()
        return net.last(torch.cat([net.left(x).tanh(), net.right(x).relu()], 1))

    net = LambdaModule(
        run_layers, first=create_conv(3, 4), left=create_conv(4, 6), right=create_conv(4, 2), last=create_conv(8, 2)
    )
    spec = ModelSpec("other", (8, 8), 2, stride=2, min_size=4)
    base_graph = capture_base_graph(net, spec)
    # The concat would have the same tensor twice without both layers, so the second bypass is skipped.
    weights, bypassed_indices = bypass_layers(base_graph.copy(), [1, 2])
    assert bypassed_indices == {1}
    weights[3] = torch.randn(weights[3][0].shape), weights[3][1]
    content = serialize_pruned_model(base_graph, PrunedModel(weights, bypassed_indices=frozenset(bypassed_indices)))

    images = torch.rand(3, 3, 6, 10) if dynamic_axes else torch.rand(2, 3, 8, 8)
    (output,) = load_weights(capture_base_graph(net, spec, dynamic_axes), content)(images)

    features = net.first(images).relu()
    expected = F.conv2d(torch.cat([features, net.right(features).relu()], 1), *weights[3], padding=1)
    torch.testing.assert_close(output, expected)


def test_layer_with_another_output_size_or_an_add_as_consumer_is_not_bypassed():
    def run_layers(net, x):
        x = net.strided(net.first(x).relu()).relu()
        return net.last(net.hidden(x + net.residual(x).relu()).relu())

    convs = {name: create_conv(4, 4) for name in ("residual", "hidden", "last")}
    net = LambdaModule(run_layers, first=create_conv(3, 4), strided=nn.Conv2d(4, 4, 3, 2, 1), **convs)
    graph = capture_base_graph(net, ModelSpec("other", (8, 8), 2))

    removals = list_layer_removals(graph, CostModel(graph, CostCoefficients(4)))

    assert [(removal.conv_index, removal.is_bypass) for removal in removals] == [(2, False), (3, True)]


@pytest.mark.parametrize(
    "head_class,head_arguments,head",
    [
        ("Segment26", (8, 16), "nms-free"),
        ("Pose", ([2, 3],), "raw"),
        ("OBB26", (1,), "nms-free"),
        ("Classify", (), "raw"),
    ],
)
def test_distillation_reduces_loss_for_each_task(head_class, head_arguments, head):
    checkpoint = save_yolo(create_tiny_yolo(head_class, head_arguments, end2end=head == "nms-free"))
    channel_pruner = create_channel_pruner(load_model(checkpoint, head=head, batch=4))
    distiller = create_distiller(channel_pruner)
    compute_loss = distiller.compute_validation_loss

    model = channel_pruner.convert_to_relu(channel_pruner.prune_model(channel_pruner.unpruned_model, 0.7))

    assert channel_pruner.compute_relative_cost(model) <= 0.7
    assert compute_loss(channel_pruner.unpruned_model) == pytest.approx(0, abs=1e-4)
    assert compute_loss(distiller.distill_model(model, 0.7, 0.15)[0]) < 0.9 * compute_loss(model)


def test_distillation_that_increases_loss_is_discarded(classifier, monkeypatch):
    channel_pruner = create_channel_pruner(load_model(classifier.checkpoint_path, batch=8))
    monkeypatch.setattr(distillation, "_MAX_LEARNING_RATE", 30.0)
    distiller = create_distiller(channel_pruner)
    distiller.relative_learning_rate = 3000.0
    model = channel_pruner.prune_model(channel_pruner.unpruned_model, 0.9)
    assert distiller.distill_model(model, 0.9, 0.01)[0] is model
    assert distiller.relative_learning_rate == 1500


@pytest.mark.parametrize("dynamic_axes", [(), ("batch", "size")])
def test_final_conv_with_empty_weight_outputs_its_bias(dynamic_axes):
    net = LambdaModule(
        lambda net, x: torch.cat([net.retained(x), net.final(net.hidden(x).relu())], 1).flatten(2),
        retained=create_conv(3),
        hidden=create_conv(3),
        final=create_conv(),
    )
    base_graph = capture_base_graph(net, ModelSpec("other", (8, 8), 2, stride=2, min_size=4), dynamic_axes)
    bias = torch.arange(4.0)
    weights = {0: get_conv_weights(base_graph)[0], 2: (torch.zeros(4, 0), bias)}

    graph = build_pruned_graph(base_graph, PrunedModel(weights))

    images = torch.rand(3, 3, 6, 10) if dynamic_axes else torch.rand(2, 3, 8, 8)
    (output,) = graph.build_module()(images)
    assert len(get_convs(graph)) == 1
    assert (output[:, 4:] == bias[:, None]).all()
    torch.testing.assert_close(output[:, :4], net(images)[:, :4])


def test_serialized_weights_round_trip_and_reject_another_graph():
    spec = ModelSpec("other", (8, 8), 2)
    base_graph = capture_base_graph(nn.Sequential(create_conv(3, 4), nn.SiLU(), create_conv(4, 2)), spec)
    (stem_weight, stem_bias), (weight, bias) = get_conv_weights(base_graph).values()
    model = PrunedModel({0: (stem_weight[[1, 3]], stem_bias[[1, 3]]), 1: (weight[:, [1, 3]], bias)}, use_relu=True)

    content = serialize_pruned_model(base_graph, model)

    tensors = safetensors.torch.load(content)
    assert tensors.keys() == {"relu", "layout", "bypassed", "0.rows", "1.weight", "1.bias"}
    assert tensors["0.rows"].tolist() == [1, 3]
    images = torch.randn(2, 3, 8, 8)
    expected = F.conv2d(F.conv2d(images, *model.weights[0], padding=1).relu(), *model.weights[1], padding=1)
    torch.testing.assert_close(load_weights(base_graph, content)(images)[0], expected)
    wider_graph = capture_base_graph(nn.Sequential(create_conv(3, 6), nn.SiLU(), create_conv(6, 2)), spec)
    with pytest.raises(UserError, match=r"shape \[4, 3, 3, 3\] for convolution 0, got \[6, 3, 3, 3\]"):
        deserialize_pruned_model(wider_graph, content)


def test_disable_tf32_restores_previous_settings():
    def get_settings():
        return torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()

    previous_settings = get_settings()
    with disable_tf32("cuda"):
        assert get_settings() == (False, "highest")
    assert get_settings() == previous_settings


@pytest.mark.slow
def test_detector_is_pruned_once_for_every_precision_and_input(detector, cli, monkeypatch):
    options = {"prune": True, "data": detector.data, "max_drop": 2}
    unpruned_path = export_model(detector.checkpoint_path).path
    output = cli("export", "--prune", "--prune-steps", 600, "--data", detector.data, "--max-drop", 2)
    for expected_text in ("NOT equivalent", "specialized", "left: trying", "ships"):
        assert expected_text in output

    monkeypatch.setattr(pruner, "prune_model", lambda *_, **__: pytest.fail("The stored weights were not reused."))
    run = export_model(**options)
    artifact = run.manifest.artifacts["model.pruned.onnx"]
    pruned_accuracy = artifact.onnx.pruned.accuracy
    assert run.written == []
    assert b"<svg" in (run.folder / "pruned.svg").read_bytes()
    assert count_onnx_weights(run.path) < 0.6 * count_onnx_weights(unpruned_path)
    assert pruned_accuracy.reference > 70
    assert pruned_accuracy.drop <= 2
    assert artifact.checks and all(check.passed for check in artifact.checks)

    scenes = generate_scenes(3, 64, seed=7)
    expected = torch.cat([run_onnx(run.path, create_image_batch([scene])) for scene in scenes])
    dynamic_path = export_model(dynamic="batch,size", input="uint8", channel_order="rgb", **options).path
    uint8_images = torch.from_numpy(np.stack([pixels for pixels, _ in scenes]))
    torch.testing.assert_close(run_onnx(dynamic_path, uint8_images), expected, rtol=1e-3, atol=1e-3)

    frame_path = export_model(frame="128x128", nms=True, **options).path
    assert frame_path.name == "model.pruned.onnx"
    assert predict(frame_path, detector.images / "val").images[0].detections

    int8_run = export_model(precision="int8", target="openvino", **options)
    int8_accuracy = int8_run.manifest.artifacts["model.pruned.int8.onnx"].onnx.int8.accuracy
    assert int8_accuracy.reference == pytest.approx(pruned_accuracy.reference)
    assert int8_accuracy.drop <= 2

    pytest.importorskip("tensorrt_rtx")
    assert export_model(trt=True, **options).path.name == "model.pruned.fp16.engine"


def test_interrupted_search_exports_best_classifier_without_labels(classifier, monkeypatch):
    store_trial = PruningSearch._store_trial

    def interrupt_after_first_acceptance(pruning_search, trial):
        store_trial(pruning_search, trial)
        if trial.is_accepted:
            raise KeyboardInterrupt

    monkeypatch.setattr(PruningSearch, "_store_trial", interrupt_after_first_acceptance)
    run = export_model(
        classifier.checkpoint_path, prune=True, prune_steps=1000, data=classifier.images, task="classify", max_drop=3
    )
    report = run.manifest.artifacts["pruned.safetensors"].pruning
    assert report.interrupted
    assert report.trials[report.selected_index].accepted
    assert run.path.name == "model.pruned.onnx"


def test_unpruned_model_is_exported_when_every_candidate_is_rejected(images, cli):
    """A random network has no redundant channels, and each of its outputs is validated."""
    net = nn.Sequential(create_conv(3, 16), nn.Tanh(), create_conv(16, 16), nn.Tanh(), create_conv(16, 16))
    torch.save({"model": net, "imgsz": 16}, "random.pt")
    output = cli("export", "random.pt", "--prune", "--prune-steps", 100, "--data", images, "-o", "run")
    assert "the result is the exact model" in output
    assert "refused for" in output
    assert "NOT equivalent" not in output
    assert [path.name for path in Path("run").glob("*.onnx")] == ["model.onnx"]


def test_export_rejects_candidate_that_search_wrongly_accepted(detector, monkeypatch):
    monkeypatch.setattr(search, "compute_budget_usage", lambda *_: 0.0)
    with pytest.raises(CheckFailed, match=r"model\.pruned\.onnx .* loses"):
        export_model(detector.checkpoint_path, prune=True, prune_steps=10, data=detector.data, out="run")
    assert not list(Path("run").glob("*.onnx"))


@pytest.mark.parametrize("arguments,expected_message", [("--prune", "--data"), ("--prune-seconds 5", "needs --prune")])
def test_prune_options_reject_missing_prerequisite(checkpoint, cli, arguments, expected_message):
    assert expected_message in cli("export", checkpoint, *arguments.split(), code=2)
