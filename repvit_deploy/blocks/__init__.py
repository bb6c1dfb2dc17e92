"""RepViT and CSP blocks in plain torch. Checkpoints store their class paths and attribute names: never change those."""

from repvit_deploy.blocks.csp import C3, Bottleneck, C2f, C3k2, C3k2RepViT, C3k2RepViTParallel, RepViTC3k2
from repvit_deploy.blocks.registry import register
from repvit_deploy.blocks.repvit import PaperRepViTBlock, RepViTBlock

__all__ = [
    "C3",
    "Bottleneck",
    "C2f",
    "C3k2",
    "C3k2RepViT",
    "C3k2RepViTParallel",
    "PaperRepViTBlock",
    "RepViTBlock",
    "RepViTC3k2",
    "register",
]
