"""Operation counts and the mixed-precision module of a captured graph."""

import torch
from helpers import LambdaModule, create_conv, load_model
from torch.utils.flop_counter import FlopCounterMode

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.frontend.checkpoint.model import LoadedModel
from repvit_deploy.frontend.graph.counts import compute_graph_counts
from repvit_deploy.frontend.graph.mixed_precision import build_device_module, select_fp16_nodes


def test_mixed_precision_module_runs_layers_in_fp16_and_decoding_in_fp32():
    model = LambdaModule(lambda m, x: m.b(m.a(x).relu()) * 1e6, a=create_conv(), b=create_conv()).eval()
    graph = LoadedModel(model, ModelSpec("other", (8, 8), channels=4)).capture_graph()[0]
    module = build_device_module(graph, "cpu", select_fp16_nodes(graph, {}))
    images = torch.randn(1, 4, 8, 8)
    assert {weight.dtype for weight in module.buffers()} == {torch.float16}
    torch.testing.assert_close(module(images)[0], model(images), rtol=0, atol=5e3)


def test_graph_counts_match_torch(checkpoint):
    model = load_model(checkpoint)
    with FlopCounterMode(display=False) as counter:
        model.original_module(torch.zeros(1, 3, 32, 32))
    counts = compute_graph_counts(model.capture_graph()[0].fx)
    assert counts.flops == counter.get_total_flops()
    assert counts.parameters == sum(weight.numel() for weight in model.original_module.parameters())
