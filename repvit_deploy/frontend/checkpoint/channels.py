"""Infer a model's input channel count. Its first declared convolution may run late, or after a pixel unshuffle."""

from torch import nn

_RGB_CHANNEL_COUNT = 3
_MAX_CHANNEL_COUNT = 16


def get_first_conv_channel_count(model: nn.Module) -> int:
    """Return `in_channels` of the first declared `Conv2d`, or 3 if there is none."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            return layer.in_channels
    return _RGB_CHANNEL_COUNT


def list_candidate_channel_counts(model: nn.Module) -> list[int]:
    """Return input channel counts in the order to try them.

    RGB precedes the first convolution's count, for a model that accepts any count, such as by averaging the channels.
    """
    counts = [_RGB_CHANNEL_COUNT, get_first_conv_channel_count(model), *range(1, _MAX_CHANNEL_COUNT + 1)]
    config = getattr(model, "yaml", None)
    if isinstance(config, dict):
        configured_count = config.get("channels") or config.get("ch")
        if isinstance(configured_count, int):
            counts.insert(0, configured_count)
    return list(dict.fromkeys(counts))
