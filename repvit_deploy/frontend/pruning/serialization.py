"""Store a pruned model as safetensors, which contain no code and apply to the model with any input format."""

import safetensors.torch
import torch
from torch import Tensor

from repvit_deploy.core.errors import UserError
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.matchers import Layer
from repvit_deploy.frontend.pruning.network import PrunedModel, find_stem_indices, get_convs


def serialize_pruned_model(base_graph: Graph, model: PrunedModel) -> bytes:
    """Serialize `model`. For a stem, whose weights depend on the input format, store only the filter indices."""
    convs = get_convs(base_graph)
    stem_indices = find_stem_indices(base_graph)
    tensors = {"relu": torch.tensor(model.use_relu), "layout": torch.tensor(_get_weight_shapes(convs))}
    tensors["bypassed"] = torch.tensor(sorted(model.bypassed_indices), dtype=torch.int64)
    for index, (weight, bias) in model.weights.items():
        if index in stem_indices:
            tensors[f"{index}.rows"] = _find_filter_indices(convs[index], weight, bias)
        else:
            tensors[f"{index}.weight"] = weight.contiguous().clone()
            tensors[f"{index}.bias"] = bias.clone()
    return safetensors.torch.save(tensors)


def deserialize_pruned_model(base_graph: Graph, content: bytes) -> PrunedModel:
    """Read `content`, a result of `serialize_pruned_model`, for the input format of `base_graph`."""
    tensors = safetensors.torch.load(content)
    convs = get_convs(base_graph)
    _check_weight_shapes(tensors["layout"].tolist(), _get_weight_shapes(convs))
    weights = {}
    for index, layer in convs.items():
        if f"{index}.rows" in tensors:
            filter_indices = tensors[f"{index}.rows"]
            weights[index] = layer.weight[filter_indices], layer.bias[filter_indices]
        elif f"{index}.weight" in tensors:
            weights[index] = tensors[f"{index}.weight"], tensors[f"{index}.bias"]
    bypassed_indices = tensors["bypassed"].tolist() if "bypassed" in tensors else []  # release 0.2.0 stores none
    return PrunedModel(weights, bool(tensors["relu"]), frozenset(bypassed_indices))


def _get_weight_shapes(convs: dict[int, Layer]) -> list[list[int]]:
    return [list(layer.weight.shape) for layer in convs.values()]


def _check_weight_shapes(expected_shapes: list[list[int]], actual_shapes: list[list[int]]) -> None:
    if expected_shapes == actual_shapes:
        return
    mismatch = f"expected {len(expected_shapes)} convolutions, got {len(actual_shapes)}"
    for index, (expected_shape, actual_shape) in enumerate(zip(expected_shapes, actual_shapes, strict=False)):
        if expected_shape != actual_shape:
            mismatch = f"expected weight shape {expected_shape} for convolution {index}, got {actual_shape}"
            break
    raise UserError(
        f"Pruned weights do not match the graph: {mismatch}. "
        "Use the --batch, --dynamic and --input values of the pruning run."
    )


def _find_filter_indices(layer: Layer, weight: Tensor, bias: Tensor) -> Tensor:
    """Return the index of the nearest filter of `layer` for each filter in `weight` and `bias`."""
    weight_distances = (weight.flatten(1)[:, None] - layer.weight.float().flatten(1)).abs().sum(2)
    bias_distances = (bias[:, None] - layer.bias).abs()
    return (weight_distances + bias_distances).argmin(1)
