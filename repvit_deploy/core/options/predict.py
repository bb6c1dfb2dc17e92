"""The options of `predict`, and of `Predictor.predict_stream`."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from repvit_deploy.core.class_list import ClassList, parse_class_list
from repvit_deploy.core.options.base import Confidence, Count, Flag, Options, Threads
from repvit_deploy.core.spec import Device, Nms

DEFAULT_TIMEOUT = 10.0  # in seconds
Timeout = Annotated[float, Field(gt=0, le=86400)]


class StreamOptions(Options):
    """The keywords of `Predictor.predict_stream`."""

    max_frames: Count | None = None
    drop_frames: bool | None = None
    timeout: Timeout = DEFAULT_TIMEOUT


class PredictOptions(Options):
    conf: Annotated[
        Confidence | None, Flag(f"The confidence threshold. By default, the file's own, or else {Nms.conf}.", "C")
    ] = None
    iou: Annotated[float | None, Flag("The IoU threshold of NMS. By default, the file's own.", "IOU")] = None
    max_det: Annotated[Count | None, Flag("The most detections in an image.", "N", int | None)] = None
    classes: Annotated[
        ClassList | None,
        BeforeValidator(parse_class_list),
        Flag("Report only these classes, by name or index, such as dog,person.", "LIST", str | None),
    ] = None
    save: Annotated[
        Path | None, Flag("Save each image and video to this directory, annotated with its predictions.", "DIR")
    ] = None
    device: Annotated[Device | None, Flag("By default, the CPU unless there is an engine.")] = None
    threads: Annotated[
        Threads | None, Flag("CPU threads for the model, and for each codec. By default, all cores.", "N", int | None)
    ] = None
    max_frames: Annotated[Count | None, Flag("Stop each video after this many frames.", "N", int | None)] = None
    all_frames: Annotated[bool, Flag("Do not drop the frames of a live source when the model is slower.")] = False
    timeout: Annotated[Timeout, Flag("Fail if a URL sends no data for this long.", "S")] = DEFAULT_TIMEOUT
