"""The keywords of `Predictor`. None selects the file's own setting."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from repvit_deploy.core.options.base import Confidence, Count, Options, Threads
from repvit_deploy.core.spec import Device, Size, parse_size


class PredictorOptions(Options):
    threads: Threads | None = None
    device: Device | None = None
    conf: Confidence | None = None
    iou: Annotated[float, Field(gt=0, le=1)] | None = None
    max_det: Count | None = None
    imgsz: Annotated[Size | None, BeforeValidator(parse_size)] = None
    batch: Count | None = None
