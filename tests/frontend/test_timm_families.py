import pytest
import timm
import torch
from helpers import randomize_batch_norms
from timm.utils import reparameterize_model
from torch import nn

from repvit_deploy import export_model
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.frontend.checkpoint.model import LoadedModel
from repvit_deploy.frontend.graph.counts import compute_graph_counts

FAMILIES = [
    "repvgg_a0",
    "mobileone_s0",
    "fastvit_t8",
    "fastvit_sa12",
    "repghostnet_050",
    "efficientvit_m0",
    "efficientvit_b0",
    "mobilenetv4_conv_small",
    "mobilenetv4_hybrid_medium",
    "resnet18",
    "convnext_atto",
    "repvit_m0_9",
    "repvit_m1",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_fusion_leaves_no_more_layers_than_timm_reparameterization(name):
    model = timm.create_model(name)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith("gamma"):  # layer scales start near zero, which would hide their branches
                nn.init.uniform_(weight, 0.1, 0.5)
    torch.save(randomize_batch_norms(model).state_dict(), "model.pth")
    fused_counts = export_model("model.pth", arch=name, imgsz=224).manifest.fuse.fused  # raises unless it verifies
    timm_graph, _ = LoadedModel(reparameterize_model(model), ModelSpec("other", (224, 224))).capture_graph()
    timm_counts = compute_graph_counts(timm_graph.fx)
    assert fused_counts.batch_norm_count <= timm_counts.batch_norm_count
    assert fused_counts.operators["conv2d"] <= timm_counts.operators["conv2d"]
