"""Rebuild RepViT from a state dict's keys and shapes, in the official layout or timm's, under the same layer names.

Each layer may be in its training form or reparameterized.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from repvit_deploy.core.spec import ActivationName

_ACTIVATIONS: dict[ActivationName, type[nn.Module]] = {
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
}
_OFFICIAL_LAYOUT_CONVS = ("features.0.0", "features.1.channel_mixer.m.0")
_TIMM_LAYOUT_CONVS = ("stem.conv1", "stages.0.blocks.0.channel_mixer.conv1")
_QUANTILE_COUNT = 64


class _ChannelMixer(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _SqueezeExcite(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x.mean((2, 3), keepdim=True)).sigmoid()


class _TokenMixer(nn.ModuleDict):
    def forward(self, x: Tensor) -> Tensor:
        mixed = self["conv"](x) + self["conv1"](x) + x
        return self["bn"](mixed) if "bn" in self else mixed


class _ClassifierHead(nn.ModuleDict):
    """One classifier, or the mean of the main classifier and the distillation classifier."""

    def forward(self, x: Tensor) -> Tensor:
        pooled = x.mean((2, 3))
        logits = [classifier(pooled) for classifier in self.values()]
        return logits[0] if len(logits) == 1 else (logits[0] + logits[1]) / 2


class _FusedClassifierHead(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mean((2, 3)))


def is_repvit_state_dict(state_dict: Mapping[str, Tensor]) -> bool:
    return _has_convs(state_dict, _OFFICIAL_LAYOUT_CONVS) or _has_convs(state_dict, _TIMM_LAYOUT_CONVS)


def _has_convs(state_dict: Mapping[str, Tensor], prefixes: tuple[str, ...]) -> bool:
    return all(f"{prefix}.c.weight" in state_dict or f"{prefix}.weight" in state_dict for prefix in prefixes)


def build_repvit(state_dict: Mapping[str, Tensor], activation: ActivationName) -> nn.Module:
    """Build the architecture only. The caller loads `state_dict` strictly, which detects any omitted layer."""
    builder = _RepViTBuilder(state_dict, _ACTIVATIONS[activation])
    if _has_convs(state_dict, _OFFICIAL_LAYOUT_CONVS):
        return builder.build_official_model()
    return builder.build_timm_model()


def is_rebuilt_repvit(model: nn.Module) -> bool:
    """Return True if `model` comes from `build_repvit`."""
    return any(isinstance(layer, _ChannelMixer) for layer in model.modules())


def compute_activation_errors(model: nn.Module) -> dict[str, float]:
    """Return how much each candidate activation disagrees with the BN statistics, or {} if the mixers have no BN.

    A state dict does not record its activation. But in a channel mixer, the output of the first BN is approximately
    N(bias, weight^2), so each activation implies a mean at the second BN. The error is the median distance between that
    mean and the running mean, in running standard deviations.
    """
    quantiles = torch.special.ndtri((torch.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT)
    distances: dict[ActivationName, list[Tensor]] = {name: [] for name in _ACTIVATIONS}
    mixers: list[Any] = [layer for layer in model.modules() if isinstance(layer, _ChannelMixer)]
    for expansion, _, projection in mixers:
        if not hasattr(expansion, "bn") or not hasattr(projection, "bn"):
            continue
        pre_activations = expansion.bn.bias[:, None] + expansion.bn.weight[:, None] * quantiles
        running_std = (projection.bn.running_var + projection.bn.eps).sqrt()
        for name, activation_class in _ACTIVATIONS.items():
            activation_mean = activation_class()(pre_activations).mean(1)
            implied_mean = projection.c(activation_mean[None, :, None, None]).flatten()
            distances[name].append((implied_mean - projection.bn.running_mean).abs() / running_std)
    return {name: float(torch.cat(tensors).median()) for name, tensors in distances.items() if tensors}


def _create_sequential(layers: Mapping[str, nn.Module | None], cls: type[nn.Sequential] = nn.Sequential) -> nn.Module:
    """Return a `cls` of the named `layers`, omitting those that are None."""
    return cls(OrderedDict((name, layer) for name, layer in layers.items() if layer is not None))


class _RepViTBuilder:
    """Each method builds the layer whose state dict keys start with `prefix`; an optional layer is None if absent."""

    def __init__(self, state_dict: Mapping[str, Tensor], activation_class: type[nn.Module]) -> None:
        self._state_dict = state_dict
        self._activation_class = activation_class
        self._prefixes = {key.rsplit(".", depth)[0] for key in state_dict for depth in range(1, key.count(".") + 1)}

    def build_official_model(self) -> nn.Module:
        features = [self._build_conv_pair("features.0", "0", "2", stride=2)]
        features += [self._build_official_block(prefix) for prefix in self._list_child_prefixes("features")[1:]]
        head = self._build_head("classifier", "classifier", "classifier_dist")
        return _create_sequential({"features": nn.Sequential(*features), "classifier": head})

    def build_timm_model(self) -> nn.Module:
        stages = []
        for stage_prefix in self._list_child_prefixes("stages"):
            blocks = [self._build_timm_block(prefix) for prefix in self._list_child_prefixes(f"{stage_prefix}.blocks")]
            downsample = self._build_timm_downsample(f"{stage_prefix}.downsample")
            stages.append(_create_sequential({"downsample": downsample, "blocks": nn.Sequential(*blocks)}))
        stem = self._build_conv_pair("stem", "conv1", "conv2", stride=2)
        head = self._build_head("head", "head", "head_dist")
        return _create_sequential({"stem": stem, "stages": nn.Sequential(*stages), "head": head})

    def _list_child_prefixes(self, prefix: str) -> list[str]:
        """Return the prefixes of the consecutively numbered children of a `Sequential`."""
        child_prefixes: list[str] = []
        while f"{prefix}.{len(child_prefixes)}" in self._prefixes:
            child_prefixes.append(f"{prefix}.{len(child_prefixes)}")
        return child_prefixes

    def _build_official_block(self, prefix: str) -> nn.Module:
        mixer_prefix = f"{prefix}.token_mixer"
        is_downsampling = f"{mixer_prefix}.2" in self._prefixes
        if is_downsampling:
            spatial_layer = self._build_conv(f"{mixer_prefix}.0", stride=2, depthwise=True)
            pointwise_layer = self._build_conv(f"{mixer_prefix}.2")
        else:
            spatial_layer = self._build_token_mixer(f"{mixer_prefix}.0")
            pointwise_layer = None
        squeeze_excite = self._build_squeeze_excite(f"{mixer_prefix}.1")
        token_mixer = _create_sequential({"0": spatial_layer, "1": squeeze_excite, "2": pointwise_layer})
        channel_mixer = self._build_conv_pair(f"{prefix}.channel_mixer.m", "0", "2", cls=_ChannelMixer)
        return _create_sequential(
            {"token_mixer": token_mixer, "channel_mixer": _create_sequential({"m": channel_mixer})}
        )

    def _build_timm_block(self, prefix: str) -> nn.Module:
        return _create_sequential(
            {
                "token_mixer": self._build_token_mixer(f"{prefix}.token_mixer"),
                "se": self._build_squeeze_excite(f"{prefix}.se"),
                "channel_mixer": self._build_conv_pair(f"{prefix}.channel_mixer", "conv1", "conv2", cls=_ChannelMixer),
            }
        )

    def _build_timm_downsample(self, prefix: str) -> nn.Module | None:
        if prefix not in self._prefixes:
            return None
        return _create_sequential(
            {
                "pre_block": self._build_timm_block(f"{prefix}.pre_block"),
                "spatial_downsample": self._build_conv(f"{prefix}.spatial_downsample", stride=2, depthwise=True),
                "channel_downsample": self._build_conv(f"{prefix}.channel_downsample"),
                "ffn": self._build_conv_pair(f"{prefix}.ffn", "conv1", "conv2", cls=_ChannelMixer),
            }
        )

    def _build_conv(self, prefix: str, stride: int = 1, depthwise: bool = False) -> nn.Module:
        """Build a convolution, followed by a BN if the state dict has one."""
        if f"{prefix}.c" in self._prefixes:
            conv = self._build_conv(f"{prefix}.c", stride, depthwise)
            return _create_sequential({"c": conv, "bn": self._build_batch_norm(f"{prefix}.bn")})
        out_channels, channels_per_group, kernel_size, _ = self._state_dict[f"{prefix}.weight"].shape
        groups = out_channels if depthwise else 1
        has_bias = f"{prefix}.bias" in self._state_dict
        in_channels = channels_per_group * groups
        return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=has_bias)

    def _build_batch_norm(self, prefix: str) -> nn.Module:
        return nn.BatchNorm2d(len(self._state_dict[f"{prefix}.weight"]))

    def _build_conv_pair(
        self, prefix: str, first_name: str, second_name: str, stride: int = 1, cls: type[nn.Sequential] = nn.Sequential
    ) -> nn.Module:
        """Build two convolutions with the activation between them."""
        layers = {
            first_name: self._build_conv(f"{prefix}.{first_name}", stride),
            "act": self._activation_class(),
            second_name: self._build_conv(f"{prefix}.{second_name}", stride),
        }
        return _create_sequential(layers, cls)

    def _build_token_mixer(self, prefix: str) -> nn.Module:
        if f"{prefix}.weight" in self._state_dict:  # Reparameterized: the kernel includes the identity branch.
            return self._build_conv(prefix, depthwise=True)
        mixer = _TokenMixer({name: self._build_conv(f"{prefix}.{name}", depthwise=True) for name in ("conv", "conv1")})
        if f"{prefix}.bn" in self._prefixes:
            mixer["bn"] = self._build_batch_norm(f"{prefix}.bn")
        return mixer

    def _build_squeeze_excite(self, prefix: str) -> nn.Module | None:
        if prefix not in self._prefixes:
            return None
        layers = {"fc1": self._build_conv(f"{prefix}.fc1"), "act": nn.ReLU(), "fc2": self._build_conv(f"{prefix}.fc2")}
        return _create_sequential(layers, _SqueezeExcite)

    def _build_head(self, prefix: str, main_name: str, distillation_name: str) -> nn.Module | None:
        if prefix not in self._prefixes:  # A backbone returns its last feature map.
            return None
        if f"{prefix}.weight" in self._state_dict:
            class_count, feature_count = self._state_dict[f"{prefix}.weight"].shape
            return _FusedClassifierHead(feature_count, class_count)
        names = [main_name]
        if f"{prefix}.{distillation_name}" in self._prefixes:
            names.append(distillation_name)
        return _ClassifierHead({name: self._build_linear(f"{prefix}.{name}") for name in names})

    def _build_linear(self, prefix: str) -> nn.Module:
        """Build a linear layer, preceded by a BN if the state dict has one."""
        if f"{prefix}.l" in self._prefixes:
            batch_norm = nn.BatchNorm1d(len(self._state_dict[f"{prefix}.bn.weight"]))
            return _create_sequential({"bn": batch_norm, "l": self._build_linear(f"{prefix}.l")})
        class_count, feature_count = self._state_dict[f"{prefix}.weight"].shape
        return nn.Linear(feature_count, class_count)
