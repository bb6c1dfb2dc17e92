"""Reparameterize an untrained architecture, so that it accepts a state dict that was saved in that form."""

import torch
from torch import Tensor, nn

from repvit_deploy.core.errors import UserError, escape_newlines


def reparameterize_architecture(model: nn.Module) -> nn.Module:
    """Call the `fuse`, `reparameterize` or `switch_to_deploy` method of each layer of `model`, in place.

    The weights are set to NaN first, so that `require_restored_tensors` finds each tensor that is derived from them.
    """
    from timm.utils import reparameterize_model

    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)
        return reparameterize_model(model.eval(), inplace=True)


def require_restored_tensors(model: nn.Module) -> None:
    """Raise `UserError` if a tensor outside the state dict of `model` was derived from the initial weights."""
    saved_keys = model.state_dict().keys()
    for layer_name, layer in model.named_modules():
        for name, value in (*layer.named_buffers(recurse=False), *vars(layer).items()):
            key = f"{layer_name}.{name}".removeprefix(".")
            if key not in saved_keys and isinstance(value, Tensor) and value.isnan().any():
                raise UserError(
                    f"The reparameterized model needs the tensor {escape_newlines(key)}, which is not in a state dict. "
                    "Save the state dict before reparameterization, or save the whole module."
                )
