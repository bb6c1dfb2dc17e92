"""`predict`: run an exported file on images and videos, using only the file's metadata."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from repvit_deploy.core.class_list import resolve_class_list
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import write_atomically
from repvit_deploy.core.options.base import AnyPath
from repvit_deploy.core.options.predict import PredictOptions
from repvit_deploy.core.report_files import require_replaceable_report
from repvit_deploy.core.spec import ModelSpec, ProgressCallback, format_count, ignore_progress
from repvit_deploy.core.urls import parse_url
from repvit_deploy.data.frames import Frame, convert_decoded_image, load_frame
from repvit_deploy.data.image_decoding import ImageDecodeError, describe_white_levels, read_image
from repvit_deploy.data.video_errors import IncompleteVideoError
from repvit_deploy.inference.annotation import describe_transliteration, encode_jpeg
from repvit_deploy.inference.loading import resolve_model_file
from repvit_deploy.inference.predictor import Predictor
from repvit_deploy.storage.prediction_writer import PredictionWriter
from repvit_deploy.storage.predictions import ImagePrediction, PredictReport, format_path
from repvit_deploy.workflows.predict_inputs import ImageInput, collect_inputs
from repvit_deploy.workflows.predict_videos import VideoJob

_PROGRESS_INTERVAL = 100  # in images
_MAX_DECODE_ERROR_NOTES = 10


def predict(
    file: AnyPath,
    *inputs: AnyPath | int | np.ndarray | Image.Image,
    json: AnyPath | None = None,
    retain_frames: bool | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> PredictReport:
    """Run `file` on `inputs`: images, directories of images, videos, camera indices and stream URLs.

    `file` is an exported model, or a run directory, whose newest export is used. `options` are the fields of
    `PredictOptions`. The report is also written to `json`. `retain_frames` selects whether the returned report has
    the result of each video frame: by default it does, unless they go to `json` or the source has no end.
    If a video is incomplete or interrupted, the exception has the partial result as its attribute `report`.
    """
    predict_options = PredictOptions.parse(options)
    if parse_url(file):
        raise UserError("The first argument of predict is a URL. Pass the exported model first, and then the stream.")
    images, videos = collect_inputs(inputs, predict_options.save)
    json_path = Path(json) if json else None
    if json_path:
        require_replaceable_report(json_path)
        output_paths = [image.output_path for image in images] + [video.output_path for video in videos]
        if json_path.resolve() in {path.resolve() for path in output_paths if path}:
            raise UserError(f"--json and --save would both write {json_path}. Choose another name.")
    model_file = resolve_model_file(Path(file), predict_options.device)
    spec = model_file.require_spec()
    keywords = predict_options.model_dump(include={"threads", "conf", "iou", "max_det"})
    if predict_options.classes:
        keywords["classes"] = resolve_class_list(predict_options.classes, spec.class_names, spec.class_count)
    predictor = Predictor(model_file, **keywords)
    conf = predictor.conf if spec.is_detector else None
    report = PredictReport(file=model_file.name, task=spec.task, conf=conf, images=[], skipped=[])
    report.notes += predictor.notes

    with closing(predictor):
        _predict_images(predictor, images, report, progress)
        if predict_options.save:
            report.notes += describe_transliteration(spec.class_names)
        json_writer = PredictionWriter(json_path, report) if json_path else None
        try:
            VideoJob(predictor, report, predict_options, json_writer, retain_frames, progress).predict_videos(videos)
        except (IncompleteVideoError, KeyboardInterrupt, SystemExit) as error:
            vars(error)["report"] = report
            raise
        finally:
            if json_writer:
                json_writer.close()
    return report


def _predict_images(
    predictor: Predictor, images: list[ImageInput], report: PredictReport, progress: ProgressCallback
) -> None:
    frames = _read_images(images, predictor.spec, report)
    while batch := list(islice(frames, predictor.spec.batch)):
        predictions = predictor.predict_batch([frame for _, frame in batch])
        for (image, frame), prediction in zip(batch, predictions, strict=True):
            if image.output_path:
                write_atomically(image.output_path, encode_jpeg(prediction.draw_annotations()))
            report.images.append(
                ImagePrediction(
                    **dict(prediction.to_record()),
                    image=format_path(image.name),
                    height=frame.size[0],
                    width=frame.size[1],
                    saved=format_path(image.output_path) if image.output_path else None,
                )
            )
            if len(report.images) % _PROGRESS_INTERVAL == 0:
                progress(f"{len(report.images)} of {format_count(len(images), 'image')}")


def _read_images(
    images: list[ImageInput], spec: ModelSpec, report: PredictReport
) -> Iterator[tuple[ImageInput, Frame]]:
    """Yield each of `images` that can be decoded, and list the others in `report`."""
    decode_errors = []
    white_levels = set()
    for image in images:
        if not isinstance(image.source, Path):
            yield image, load_frame(image.source, spec)
            continue
        try:
            decoded_image = read_image(image.source, spec)
        except ImageDecodeError as error:
            if image.is_required:
                raise
            report.skipped.append(format_path(image.name))
            decode_errors.append(format_path(str(error)))
            continue
        if decoded_image.white_level:
            white_levels.add(decoded_image.white_level)
        yield image, convert_decoded_image(decoded_image.pixels, spec)
    if images and len(decode_errors) == len(images):
        raise UserError(decode_errors[0])
    report.notes += decode_errors[:_MAX_DECODE_ERROR_NOTES] + describe_white_levels(white_levels)
