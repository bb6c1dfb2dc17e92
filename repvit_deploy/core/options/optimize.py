"""The options of `optimize`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.base import (
    BUILTIN_TARGETS,
    DEFAULT_MAX_DROP,
    Count,
    Flag,
    LoadOptions,
    Milliseconds,
    Points,
    TimingThreads,
    convert_to_list,
)
from repvit_deploy.core.spec import Nms, Size, parse_size

DEFAULT_TIME_BUDGET = 600.0


def _parse_targets(targets: Any) -> list[str]:
    names = [name.strip() for entry in convert_to_list(targets) for name in str(entry).split(",")]
    return list(dict.fromkeys(names))


class OptimizeOptions(LoadOptions):
    """An option that `export` also has is validated there, and passed to each export of the search."""

    imgsz: Annotated[
        Size | None,
        BeforeValidator(parse_size),
        Flag("The size of the accuracy reference, and the largest to try. By default, as trained.", "SIZE", str | None),
    ] = None
    max_drop: Annotated[Points, Flag("Accuracy that the result may lose in total.", "POINTS")] = DEFAULT_MAX_DROP
    max_latency: Annotated[Milliseconds | None, Flag("Return the most accurate model that is this fast.", "MS")] = None
    time_budget: Annotated[
        float | None,
        Field(gt=0, le=86400),
        Flag(f"The time for the whole command. By default, {DEFAULT_TIME_BUDGET:g}.", "S"),
    ] = None
    steps: Annotated[Count | None, Flag("Training steps, in place of a time: a reproducible run.", "N")] = None
    seed: Annotated[int, Field(ge=0, lt=2**32), Flag("The random seed of pruning.", "N")] = 0
    target: Annotated[
        list[str] | None,
        BeforeValidator(_parse_targets),
        Flag(f"{BUILTIN_TARGETS}. Repeatable. By default, the installed CPU runtimes of ONNX files.", "NAME"),
    ] = None
    threads: TimingThreads = None
    frame: Annotated[
        Size | None,
        BeforeValidator(parse_size),
        Flag("Take uint8 frames of this size, such as 720x1280, and output frame coordinates.", "HxW", str | None),
    ] = None
    nms: Annotated[bool, Flag("Put NMS in the graph: the output is final boxes.")] = False
    conf: Annotated[float | None, Flag(f"With --nms, the confidence threshold. By default, {Nms.conf}.", "C")] = None
    iou: Annotated[float | None, Flag(f"With --nms, the IoU threshold. By default, {Nms.iou}.", "I")] = None
    max_det: Annotated[int | None, Flag(f"With --nms, the row count. By default, {Nms.max_det}.", "N")] = None

    @property
    def resolved_time_budget(self) -> float | None:
        """None if `steps` limits the search."""
        return None if self.steps else self.time_budget or DEFAULT_TIME_BUDGET

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.data is None:
            raise UserError("optimize needs real images for distillation and validation. Add --data PATH.")
        if self.steps and self.time_budget:
            raise UserError("--steps replaces --time-budget. Pass only one of them.")
        return self
