"""The order in which rewrite rules run."""

from collections.abc import Sequence
from functools import partial

from repvit_deploy.core.spec import FoldIdentity
from repvit_deploy.frontend.fusion import (
    affine,
    border,
    branches,
    chains,
    identity,
    layout,
    linear_block,
    slice_writes,
    top_k,
)
from repvit_deploy.frontend.fusion.driver import Phase
from repvit_deploy.frontend.fusion.rule import Rule

# In execution order: a convolution must be split by output channels before it is split by input channels.
OPTIONAL_RULES: dict[str, Rule] = {
    "split": layout.convert_split_to_convs,
    "upsample": layout.move_conv_before_upsample,
    "concat": layout.convert_concat_to_sum,
    "top-k": top_k.group_top_k,
}
TORCH_RULES = ("upsample",)  # the optional rules for the fused torch program; each backend selects its own
_RULES_THAT_CREATE_ADDS = ("upsample", "concat")


def create_phases(fold_identity: FoldIdentity, optional_rules: Sequence[str] = ()) -> list[Phase]:
    """Return the phases that every export runs, followed by one for each of `optional_rules`."""
    fold_residuals = fold_identity != "none"
    at_any_cost = fold_identity == "all"
    # These run to a fixed point first, because folding a batch norm into its consumers can prevent a branch merge.
    producer_rules: list[Rule] = [affine.fold_affine_into_producer, branches.merge_branches]
    residual_rules: list[Rule] = [identity.reject_identity_fold]
    if fold_residuals:
        producer_rules.append(branches.fold_identity_into_kernel)
        residual_rules = [
            partial(identity.fold_identity_into_stage, at_any_cost=at_any_cost),
            partial(identity.fold_identity_into_block, at_any_cost=at_any_cost),
        ]
    linear_rules: list[Rule] = [
        *producer_rules,
        affine.fold_affine_into_consumers,
        chains.fold_channel_flip,
        chains.compose_layers,
    ]
    phases: list[Phase] = [
        [border.convert_border_to_padding],
        [slice_writes.convert_slice_write_to_concat],
        producer_rules,
        linear_rules,
        [partial(linear_block.collapse_linear_block, fold_residuals=fold_residuals), *linear_rules],
        [*residual_rules, affine.fold_affine_into_producer],
    ]
    disabled_rules = _RULES_THAT_CREATE_ADDS if fold_identity == "all" else ()
    for name, rule in OPTIONAL_RULES.items():
        if name in optional_rules and name not in disabled_rules:
            phases.append([rule])
    return phases
