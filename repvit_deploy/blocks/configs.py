"""The packaged YOLO26 configs. Each is derived from the stock config that Ultralytics installs."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

type Config = dict[str, Any]

_P3, _P4, _P5 = 4, 6, 8  # layer indices of the backbone's stages
_SCHEMES = {
    "a": ("C3k2RepViT", (_P3, _P4)),
    "a-p345": ("C3k2RepViT", (_P3, _P4, _P5)),
    "a-p4": ("C3k2RepViT", (_P4,)),
    "b": ("C3k2RepViTParallel", (_P3,)),
    "c": ("RepViTC3k2", (_P3, _P4)),
}
_CONFIG_NAME_PATTERN = re.compile(rf"(yolo26[nsmlx]?(?:-seg|-pose|-obb|-cls)?)-repvit-({'|'.join(_SCHEMES)})\.yaml")


def load_packaged_config(name: str, load_stock_config: Callable[[str], Config]) -> Config | None:
    """Return the packaged config `name`, or None if there is none or if a file of that name exists."""
    match = _CONFIG_NAME_PATTERN.fullmatch(name)
    if match is None or Path(name).exists():
        return None
    stock_name, scheme = match.groups()
    config = load_stock_config(f"{stock_name}.yaml")
    block_name, layer_indices = _SCHEMES[scheme]
    for index in layer_indices:
        source, repeat_count, _, args = config["backbone"][index]
        if block_name == "C3k2RepViT":
            repeat_count = round(2 / _get_depth_multiple(config))  # two blocks at every scale
        if block_name != "RepViTC3k2":
            args = args[:1]  # only the output channel count
        config["backbone"][index] = [source, repeat_count, block_name, args]
    return config | {"yaml_file": name}


def _get_depth_multiple(config: Config) -> float:
    scales = config.get("scales")
    if not scales:
        return config.get("depth_multiple", 1.0)
    scale = config.get("scale") or next(iter(scales))
    return scales[scale][0]
