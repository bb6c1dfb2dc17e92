"""Remove the wrappers and hooks that training adds to a model."""

from torch import nn
from torch.nn.utils import prune

from repvit_deploy.frontend import torch_internals


def unwrap_model(model: nn.Module) -> tuple[nn.Module, bool]:
    """Return the model to export, and True if it is the student of a distillation wrapper."""
    model = _remove_wrappers(model)
    student = getattr(model, "student_model", None)
    if not isinstance(student, nn.Module):
        _remove_training_hooks(model)
        return model, False
    # The trainer sets these attributes on the outermost module.
    vars(student).update({name: vars(model)[name] for name in ("names", "args") if name in vars(model)})
    student = _remove_wrappers(student)
    _remove_training_hooks(student)
    _remove_feature_hooks(student)
    return student, True


def _remove_wrappers(model: nn.Module) -> nn.Module:
    """Remove data-parallel and `torch.compile` wrappers at every depth."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _remove_wrappers(model.module)
    if (uncompiled_module := torch_internals.get_uncompiled_module(model)) is not None:
        return _remove_wrappers(uncompiled_module)
    children = torch_internals.get_child_table(model)
    for name, child in children.items():
        if child is not None:
            children[name] = _remove_wrappers(child)
    return model


def _remove_training_hooks(model: nn.Module) -> None:
    """Remove backward hooks, and multiply the masks of `torch.nn.utils.prune` into the weights."""
    for layer in model.modules():
        torch_internals.remove_backward_hooks(layer)
        for name in torch_internals.get_pruned_tensor_names(layer):
            prune.remove(layer, name)


def _remove_feature_hooks(student: nn.Module) -> None:
    """Remove the forward hooks with which Ultralytics collects features for distillation."""
    for layer in student.modules():
        hooks = torch_internals.get_forward_hooks(layer)
        for hook_id, hook in list(hooks.items()):
            if type(hook).__name__ == "FeatureHook":
                del hooks[hook_id]
