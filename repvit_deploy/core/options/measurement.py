"""The options of `bench`, `gate`, `inspect` and `compare`."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator
from typing_extensions import Self

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.base import (
    BUILTIN_TARGETS,
    DEFAULT_MAX_DROP,
    DEFAULT_TARGET,
    Count,
    DeviceOption,
    Flag,
    LoadOptions,
    Milliseconds,
    Points,
    Seconds,
    SourceOptions,
    Threads,
    TimingSeconds,
    TimingThreads,
    convert_to_list,
)
from repvit_deploy.core.spec import (
    Size,
    check_shape,
    parse_size,
)


def _parse_sizes(value: Any) -> list[Size]:
    """Parse a list as several sizes, and any other value, including a tuple, as one size."""
    return [parse_size(size) for size in (value if isinstance(value, list) else [value])]


def _parse_percent(value: float | str) -> float:
    with suppress(ValueError):
        percent = float(str(value).strip().removesuffix("%"))
        if 0 <= percent < math.inf:
            return percent
    raise UserError(f"--max-slowdown takes a percentage, such as 5 or 5%, not '{value}'.")


EndToEnd = Annotated[bool, Flag("Time from frames to predictions, with pre- and post-processing. Uses --data.")]
FrameSize = Annotated[
    Size | None,
    BeforeValidator(parse_size),
    Flag("With --end-to-end, the frame size. By default, a file's own --frame, or 720x1280.", "HxW", str | None),
]


def _check_frame_option(frame: Size | None, end_to_end: bool) -> None:
    if frame is None:
        return
    if not end_to_end:
        raise UserError("--frame needs --end-to-end.")
    check_shape(1, frame)


class BenchOptions(SourceOptions):
    batch: Annotated[
        list[Count] | None,
        BeforeValidator(convert_to_list),
        Flag("The batch size. Repeat it to sweep.", "N", list[int] | None),
    ] = None
    imgsz: Annotated[
        list[Size] | None,
        BeforeValidator(_parse_sizes),
        Flag("640 or 480x640. Repeat it to sweep.", "SIZE", list[str] | None),
    ] = None
    device: DeviceOption = None
    threads: TimingThreads = None
    seconds: TimingSeconds = 5.0
    compile: Annotated[bool, Flag("On a GPU, add a torch.compile row.")] = False
    end_to_end: EndToEnd = False
    frame: FrameSize = None

    @model_validator(mode="after")
    def _check_end_to_end_options(self) -> Self:
        _check_frame_option(self.frame, self.end_to_end)
        if self.compile and self.end_to_end:
            raise UserError("--compile adds a torch row, and --end-to-end times only exported files. Remove one.")
        return self

    def expand_sweep(self) -> list[LoadOptions]:
        source_options = self.model_dump(include=set(SourceOptions.model_fields))
        batches: Iterable[int | None] = dict.fromkeys(self.batch) if self.batch else [None]
        sizes: Iterable[Size | None] = dict.fromkeys(self.imgsz) if self.imgsz else [None]
        return [
            LoadOptions.parse(source_options | {"batch": batch, "imgsz": size}) for batch in batches for size in sizes
        ]


class GateOptions(LoadOptions):
    max_slowdown: Annotated[
        float, BeforeValidator(_parse_percent), Flag("The slowdown that is allowed.", "PERCENT", str)
    ] = 5.0
    max_median: Annotated[Milliseconds | None, Flag("A budget for the candidate's median.", "MS")] = None
    max_p99: Annotated[Milliseconds | None, Flag("A budget for the candidate's p99.", "MS")] = None
    time_budget: Annotated[Seconds, Flag("Stop with the verdict undecided after this time.", "S")] = 120.0
    device: DeviceOption = None
    threads: Annotated[Threads | None, Flag("By default, 1, or a stored baseline's.", "N")] = None
    allow_other_shape: Annotated[bool, Flag("Compare models with different batch or image sizes.")] = False
    max_drop: Annotated[
        Points | None,
        Flag(f"Accuracy on --data that the candidate may lose. By default, {DEFAULT_MAX_DROP:g}.", "POINTS"),
    ] = None
    end_to_end: EndToEnd = False
    frame: FrameSize = None

    @property
    def resolved_max_drop(self) -> float:
        return DEFAULT_MAX_DROP if self.max_drop is None else self.max_drop

    @model_validator(mode="after")
    def _check_dependent_options(self) -> Self:
        _check_frame_option(self.frame, self.end_to_end)
        if self.max_drop is not None and not self.data:
            raise UserError("--max-drop needs images to measure accuracy on. Add --data data.yaml.")
        return self


class InspectOptions(LoadOptions):
    target: Annotated[str, Flag(f"The runtime to check operators against: {BUILTIN_TARGETS}.", "NAME")] = DEFAULT_TARGET


class CompareOptions(LoadOptions):
    device: DeviceOption = None
    threads: TimingThreads = None
    seconds: TimingSeconds = 10.0
    max_drop: Annotated[Points, Flag("With --data, name the fastest that loses at most this.", "POINTS")] = (
        DEFAULT_MAX_DROP
    )
