"""`Predictor` on hand-built models: its inputs, batches, options and errors."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from repvit_deploy import Predictor, UserError
from repvit_deploy.core import image_ops
from repvit_deploy.core.spec import CenterCrop, ModelSpec, Nms, Preprocessing
from repvit_deploy.data.images import create_input_batch, preprocess_image
from repvit_deploy.inference.onnx_header import read_onnx_header
from repvit_deploy.inference.pipeline import Pipeline

NAMES = ["red", "green", "blue"]
LETTERBOX = Preprocessing("letterbox")


def save_color_detector(batch=1, size=64, head="raw"):
    """Save a detector with one box, around (32, 32). The score of each class is the maximum of that channel."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        detector (float[{batch}, 3, {size}, {size}] images) => (float[{batch}, 7, 1] output0)
        <float[1, 4, 1] box = {{32, 32, 16, 8}}, float zero = {{0}}>
        {{
            rows = ReduceMax <axes = [3], keepdims = 0> (images)
            scores = ReduceMax <axes = [2]> (rows)
            best = ReduceMax <axes = [1]> (scores)
            zeros = Mul (best, zero)
            boxes = Add (zeros, box)
            output0 = Concat <axis = 1> (boxes, scores)
        }}""")
    metadata = {"task": "detect", "names": str(dict(enumerate(NAMES))), "imgsz": "[64, 64]"}
    onnx.helper.set_model_props(model, metadata | {"args": str({"nms": head == "nms"})})
    onnx.save(model, "model.onnx")
    return Path("model.onnx")


def create_frame(class_id, level=204, size=(72, 128)):
    frame = np.zeros((*size, 3), np.uint8)
    frame[..., 2 - class_id] = level
    return frame


def create_recording_predictor(spec, **pipeline_options):
    """Return a predictor, and the list of the inputs that its model receives."""
    batches = []

    def record_batch(batch):
        batches.append(batch.copy())
        return [np.zeros((len(batch), 2), np.float32)]

    return Predictor(Pipeline(spec, record_batch, **pipeline_options)), batches


@pytest.fixture(params=["opencv", "numpy"])
def image_library(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(image_ops, "load_opencv", lambda: None)


def test_every_form_of_an_image_gives_the_same_detection(image_library):
    frame = create_frame(0)
    rgb_frame = frame[..., ::-1].copy()
    Image.fromarray(rgb_frame).save("frame.png")
    read_only_frame = np.frombuffer(frame.tobytes(), np.uint8).reshape(frame.shape)
    images = [frame, read_only_frame, rgb_frame[..., ::-1], np.asfortranarray(frame), frame.repeat(2, 1)[:, ::2]]
    images += [np.dstack([frame, frame[..., 0]]), Image.fromarray(rgb_frame), Image.fromarray(rgb_frame).convert("P")]
    images += ["frame.png", Path("frame.png")]
    predictor = Predictor(save_color_detector(), threads=1)
    for image in images:
        prediction = predictor.predict_image(image)
        assert prediction.boxes.tolist() == [[48, 28, 80, 44]]
        assert prediction.scores == pytest.approx([0.8])
        assert (prediction.class_ids.tolist(), prediction.names) == ([0], ["red"])
        assert prediction.image[0, 0, :3].tolist() == [0, 0, 204]
    for gray_frame in (frame[..., 2], frame[..., 2:]):
        assert predictor.predict_image(gray_frame).scores == pytest.approx([0.8])


@pytest.mark.parametrize(
    "image,message",
    [
        (np.zeros((8, 8, 3), np.float32), "dtype uint8.*got float32"),
        (np.zeros((8, 8, 3), np.uint16), "dtype uint8.*got uint16"),
        (np.zeros((3, 8, 8), np.uint8), r"height x width x 3.*\(3, 8, 8\)"),
        (np.zeros((2, 8, 8, 3), np.uint8), "predict_batch"),
        (np.zeros(8, np.uint8), "height x width"),
        (np.zeros((0, 8, 3), np.uint8), "empty"),
        (Image.new("RGB", (0, 0)), "empty"),
        (None, "is None"),
        ([[1]], "got list"),
        ("missing.png", "missing.png.*does not exist"),
    ],
)
def test_invalid_image_is_rejected_and_the_predictor_remains_usable(image, message):
    predictor = Predictor(save_color_detector())
    with pytest.raises(UserError, match=message):
        predictor.predict_image(image)
    assert predictor.predict_image(create_frame(1)).names == ["green"]


@pytest.mark.parametrize(
    "options,message",
    [
        ({"conf": 25}, "conf"),
        ({"threads": 0}, "threads"),
        ({"classes": ["cyan"]}, "no class 'cyan'.*red, green, blue"),
        ({"classes": 3}, "from 0 to 2"),
        ({"classes": []}, "empty"),
        ({"batch": 2}, "--dynamic"),
        ({"imgsz": 96}, "--dynamic"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(UserError, match=message):
        Predictor(save_color_detector(), **options)


@pytest.mark.parametrize("file_batch,batch", [(1, None), (3, None), ("N", None), ("N", 4)])
def test_batches_and_streams_pair_each_image_with_its_result(file_batch, batch):
    frames = [create_frame(index % 3, 130 + index, (64, 32 + 16 * index)) for index in range(7)]
    predictor = Predictor(save_color_detector(file_batch), batch=batch)
    for predictions in (predictor.predict_batch(frames), list(predictor.predict_stream(iter(frames)))):
        assert [prediction.class_ids[0] for prediction in predictions] == [0, 1, 2, 0, 1, 2, 0]
        assert [round(255 * prediction.scores[0]) for prediction in predictions] == list(range(130, 137))
        assert [prediction.frame_index for prediction in predictions] == list(range(7))
    assert predictor.predict_batch([]) == []
    assert len(predictor.predict_batch(np.stack([frames[0]] * 2))) == 2
    with pytest.raises(UserError, match="predict_image"):
        predictor.predict_batch(frames[0])


def test_stream_of_one_reused_array_yields_every_frame_before_its_error():
    def read_frames():
        buffer = create_frame(0)
        for class_id in (0, 1, 2, 1):
            buffer[...] = create_frame(class_id)
            yield buffer
        raise OSError("disconnected")

    names = []
    with pytest.raises(OSError, match="disconnected"):
        for prediction in Predictor(save_color_detector(3)).predict_stream(read_frames()):
            names += prediction.names
    assert names == ["red", "green", "blue", "green"]


def test_concurrent_calls_return_their_own_results():
    predictor = Predictor(save_color_detector(), threads=1)
    levels = list(range(120, 256)) * 2
    with ThreadPoolExecutor(8) as pool:
        predictions = pool.map(lambda level: predictor.predict_image(create_frame(level % 3, level)), levels)
    assert [round(255 * prediction.scores[0]) for prediction in predictions] == levels


def test_closed_predictor_rejects_calls():
    with Predictor(save_color_detector()) as predictor:
        prediction = predictor.predict_image(create_frame(2))
    assert prediction.names == ["blue"]
    with pytest.raises(UserError, match="closed"):
        predictor.predict_image(create_frame(2))


@pytest.mark.parametrize(
    "options,expected_scores",
    [
        ({}, [0.9, 0.7, 0.6]),
        ({"conf": 0}, [0.9, 0.7, 0.6, 0.1]),
        ({"conf": 0.65}, [0.9, 0.7]),
        ({"iou": 0.95}, [0.9, 0.8, 0.7, 0.6]),
        ({"max_det": 2}, [0.9, 0.7]),
        ({"classes": "blue", "max_det": 1}, [0.6]),
        ({"classes": ["red", np.int64(2)]}, [0.9, 0.6]),
    ],
)
def test_options_select_detections(options, expected_scores):
    boxes = [[20, 20, 20, 20], [21, 20, 20, 20], [20, 20, 20, 20], [50, 50, 9, 9], [9, 50, 9, 9]]
    scores = [[0.9, 0, 0], [0.8, 0, 0], [0, 0.7, 0], [0, 0, 0.6], [0.1, 0, 0]]
    output = np.column_stack([boxes, scores]).T[None].astype(np.float32)
    spec = ModelSpec("detect", (64, 64), head="raw", class_count=3, class_names=tuple(NAMES), preprocessing=LETTERBOX)
    predictor = Predictor(Pipeline(spec, lambda _: [output]), **options)
    assert predictor.predict_image(create_frame(0)).scores == pytest.approx(expected_scores)


def test_top_k_rows_are_limited_only_by_an_explicit_max_det():
    rows = np.tile(np.float32([1, 1, 9, 9, 0.9, 0]), (1, Nms.max_det + 1, 1))
    spec = ModelSpec("detect", (64, 64), head="end-to-end", class_count=1, preprocessing=LETTERBOX)
    for max_det, expected_count in ((None, Nms.max_det + 1), (5, 5)):
        predictor = Predictor(Pipeline(spec, lambda _: [rows]), max_det=max_det)
        assert len(predictor.predict_image(create_frame(0))) == expected_count


@pytest.mark.parametrize("name,value", [("conf", 0.1), ("iou", 0.5), ("max_det", 500)])
def test_option_that_in_graph_nms_overrides_warns(name, value):
    with pytest.warns(UserWarning, match=f"Export it with --{name.replace('_', '-')} {value}"):
        predictor = Predictor(save_color_detector(head="nms"), **{name: value})
    assert predictor.spec.nms == Nms()


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"channel_order": "bgr"},
        {"channel_order": "rgb"},
        {"channels": 1},
        {"channels": 4},
        {"channels": 4, "channel_order": "rgb"},
        {"channels": 4, "image_loader": "opencv"},
        {"channels": 6},
        {"preprocessing": Preprocessing("stretch", mean=(0.1, 0.2, 0.3), std=(0.4, 0.5, 0.6))},
        {"preprocessing": Preprocessing("crop", 0.9)},
        {"preprocessing": Preprocessing(mean=(0.1, 0.5, 0.9), crop=CenterCrop("border", (32, 32), (32, 32)))},
    ],
    ids=str,
)
def test_frames_are_preprocessed_as_the_evaluator_preprocesses_images(fields, image_library):
    spec = replace(ModelSpec("other", (32, 32), preprocessing=LETTERBOX), **fields)
    predictor, batches = create_recording_predictor(spec)
    is_rgb = spec.channels in (3, 4) and spec.image_loader != "opencv"
    for size in [(40, 90), (40, 90), (50, 50), (90, 40), (1, 200), (32, 32), (9, 14)]:  # the padding changes
        pixels = np.random.default_rng(len(batches)).integers(256, size=(*size, spec.channels), dtype=np.uint8)
        predictor.predict_image(pixels[..., [2, 1, 0, 3][: spec.channels]] if is_rgb else pixels)
        np.testing.assert_array_equal(batches[-1], create_input_batch([preprocess_image(pixels, spec, (32, 32))], spec))


def test_gray_model_converts_bgr_by_luminance():
    predictor, batches = create_recording_predictor(ModelSpec("other", (8, 8), channels=1, channel_order="rgb"))
    predictor.predict_batch([create_frame(class_id, 255) for class_id in range(3)])
    assert [batch.max() for batch in batches] == [76, 150, 29]


def test_dynamic_size_is_padded_only_to_the_stride():
    spec = ModelSpec("other", (128, 128), batch=2, stride=32, min_size=64, preprocessing=LETTERBOX)
    predictor, batches = create_recording_predictor(spec, has_dynamic_batch=True, has_dynamic_size=True)
    predictor.predict_batch([create_frame(0, size=size) for size in [(72, 128), (70, 128), (128, 8), (50, 50)]])
    assert [batch.shape for batch in batches] == [(2, 3, 96, 128), (1, 3, 128, 64), (1, 3, 128, 128)]


def test_onnx_header_has_the_inputs_and_rejects_a_truncated_file():
    path = save_color_detector("N")
    header = read_onnx_header(path)
    assert header.inputs == {"images": ("float32", (0, 3, 64, 64))}
    assert header.metadata == {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert (header.operators, header.weight_dtypes) == ({"ReduceMax", "Mul", "Add", "Concat"}, {"float32"})
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match="truncated"):
        Predictor(path)


def test_predicting_and_drawing_need_no_optional_package():
    packages = "torch onnx onnx_ir scipy matplotlib faster_coco_eval typer jinja2 av cv2 yaml"
    script = f"""
import sys
sys.modules.update(dict.fromkeys({packages.split()}))
import numpy, repvit_deploy
prediction = repvit_deploy.Predictor("{save_color_detector()}").predict_image(numpy.full((72, 128), 255, "uint8"))
assert prediction.to_record().detections[0].name == "red" and prediction.draw_annotations().min() < 255
"""
    subprocess.run([sys.executable, "-c", script], check=True)
