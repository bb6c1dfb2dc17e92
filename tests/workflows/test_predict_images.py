"""Multi-channel, high-bit-depth and unreadable images, from the export of a checkpoint to `predict`."""

import json
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from helpers import create_tiny_yolo, save_yolo
from ultralytics import YOLO

from repvit_deploy import UserError, export_model, predict
from repvit_deploy.data.images import generate_synthetic_image


def get_scores(image_prediction):
    return [detection.score for detection in image_prediction.detections]


@pytest.mark.parametrize(
    "channels,filename,options,channel_order",
    [(4, "a.png", {"input": "uint8", "channel_order": "rgb"}, "bgra"), (6, "a.tif", {}, "pages")],
)
def test_multi_channel_predictions_match_ultralytics(channels, filename, options, channel_order):
    pixels = generate_synthetic_image(9, channels, (64, 64)).pixels
    cv2.imwritemulti(filename, [pixels] if channels == 4 else list(pixels.transpose(2, 0, 1).copy()))
    checkpoint = save_yolo(create_tiny_yolo(end2end=False, channels=channels, calibrated=True))
    expected_scores = YOLO(checkpoint)(filename, conf=0.05)[0].boxes.conf.tolist()[:5]
    path = export_model(checkpoint, **options).path
    report = predict(path, filename, conf=0.05, save="annotated")
    assert expected_scores and get_scores(report.images[0])[:5] == pytest.approx(expected_scores, abs=1e-4)

    model = onnx.load(path)
    properties = {entry.key: entry for entry in model.metadata_props}
    metadata = json.loads(properties["repvit_deploy"].value)
    assert (metadata["input"]["channel_order"], metadata["input"]["image_loader"]) == (channel_order, "opencv")
    assert channel_order.upper() in properties["input"].value

    del metadata["input"]["image_loader"]  # as in a file of release 0.2.0
    properties["repvit_deploy"].value = json.dumps(metadata)
    onnx.save(model, "released.onnx")
    assert get_scores(predict("released.onnx", filename, conf=0.05).images[0]) == get_scores(report.images[0])


def test_result_is_independent_of_the_other_files(checkpoint):
    path = export_model(checkpoint).path
    Path("images").mkdir()
    cv2.imwrite("images/dark.png", np.full((32, 32), 1000, np.uint16))
    cv2.imwrite("images/bright.png", np.full((32, 32), 60000, np.uint16))
    cv2.imwrite("images/signed.tif", np.full((32, 32), -1, np.float32))
    Path("images/slide.pgm").write_bytes(b"P5 14000 14000 255\n")
    report = predict(path, "images")
    assert report.images[1] == predict(path, "images/dark.png").images[0]
    assert [Path(name).name for name in report.skipped] == ["signed.tif", "slide.pgm"]
    assert all(text in " ".join(report.notes) for text in ("negative", "178,956,970 pixels", "1023, 65535"))
    with pytest.raises(UserError, match="over the limit of 178,956,970 pixels"):
        predict(path, "images/dark.png", "images/slide.pgm")
