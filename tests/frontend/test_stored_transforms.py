"""A classifier's preprocessing is read from its checkpoint, and verified against its library."""

import argparse
import copy
import pickle
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import create_tiny_classifier, create_tiny_yolo, load_model, save_yolo
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import v2
from torchvision.transforms._presets import ImageClassification
from ultralytics.data import augment

from repvit_deploy import CheckFailed, UserError
from repvit_deploy.core.metadata import ModelMetadata
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.data.image_decoding import DecodedImage, read_image
from repvit_deploy.data.images import create_input_batch, generate_synthetic_image, preprocess_image
from repvit_deploy.storage.manifest import Manifest
from repvit_deploy.workflows.export.context import ExportContext

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
BICUBIC = T.InterpolationMode.BICUBIC
NORMALIZE = [T.ToTensor(), T.Normalize(MEAN, STD)]
V2_NORMALIZE = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
PIPELINES = {
    "default": augment.classify_transforms(64),
    "crop": T.Compose([T.Resize(73, BICUBIC), T.CenterCrop(64), *NORMALIZE]),
    "stretch": T.Compose([T.Resize((32, 64)), *NORMALIZE]),
    "stretch and crop": T.Compose([T.Resize((70, 90)), T.CenterCrop(64), T.ToTensor()]),
    "tensor without antialiasing": T.Compose([T.ToTensor(), T.Resize((64, 64), antialias=False)]),
    "unscaled": T.Compose([T.Resize((64, 64)), T.PILToTensor(), v2.ToDtype(torch.float32)]),
    "v2": v2.Compose([v2.ToImage(), v2.Resize(70, BICUBIC), v2.CenterCrop(64), *V2_NORMALIZE]),
    "preset": ImageClassification(crop_size=64, resize_size=66),
    "square": T.Compose([augment.CenterCrop(64), augment.ToTensor(), T.Normalize(MEAN, STD)]),
    "letterbox": T.Compose([np.asarray, augment.ClassifyLetterBox(64), augment.ToTensor()]),
}
YOLOV5_SOURCE = """
from torch import nn

class Classify(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, features):
        return self.linear(features.mean((2, 3)))

class ClassificationModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Conv2d(3, 3, 1), Classify())
        self.names, self.stride = ["nut", "bolt"], [8, 16, 32]

    def forward(self, images):
        return self.model(images)
"""


def generate_pixels(size=(97, 150), seed=0):
    return generate_synthetic_image(seed, 3, size).pixels


def save_classifier(transforms, path="yolo.pt"):
    model = create_tiny_yolo("Classify", calibrated=False)
    if isinstance(transforms, T.Compose):  # `np.asarray` only lets a test call the pipeline with a Pillow image
        transforms = T.Compose([step for step in transforms.transforms if step is not np.asarray])
    model.transforms = transforms
    return save_yolo(model, path)


def save_timm_model(**entries):
    import timm

    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"interpolation": "bicubic"})
    torch.save({"model": model, **entries}, "timm.pt")
    return Path("timm.pt")


def compute_input(spec, pixels):
    return create_input_batch([preprocess_image(pixels, spec, spec.imgsz)], spec)[0]


def run_preprocessing_check(model, image_path="image.jpg"):
    if not Path(image_path).exists():
        Image.fromarray(generate_pixels()).save(image_path)
    context = ExportContext(model, "auto", open_dataset(Path(image_path)), print, "")
    assert context.preprocessing_checks, context.assumptions
    return context.preprocessing_checks[0]


def replace_preprocessing(model, **changes):
    return replace(model, spec=replace(model.spec, preprocessing=replace(model.spec.preprocessing, **changes)))


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("name", PIPELINES)
def test_input_matches_stored_transforms(name, trust):
    model = load_model(save_classifier(PIPELINES[name]), trust=trust)
    pixels = generate_pixels()
    expected = PIPELINES[name](Image.fromarray(pixels)).numpy()
    gray_level = 1 / 255 / min(model.spec.preprocessing.std)
    is_pillow_resize = name not in ("tensor without antialiasing", "v2", "square", "letterbox")
    tolerance = 1e-4 if is_pillow_resize else 1.01 * gray_level
    np.testing.assert_allclose(compute_input(model.spec, pixels), expected, atol=tolerance)
    assert run_preprocessing_check(model).parts.keys() == {"decoded pixels", "network input"}
    assert run_preprocessing_check(load_model(Path("yolo.pt"), trust=trust, normalize="0.5/0.25", imgsz=96)).passed
    pickle.dumps(copy.deepcopy(model.original_module))


def test_default_transforms_retain_the_values_that_the_graph_hash_covers():
    preprocessing = load_model(save_classifier(PIPELINES["default"])).spec.preprocessing
    values = preprocessing.resize_method, preprocessing.crop_fraction, preprocessing.mean, preprocessing.std
    assert repr(values) == "('crop', 1.0, (0.0,), (1.0,))"


@pytest.mark.parametrize(
    "steps,message",
    [
        ([T.Resize(64), T.CenterCrop(64), T.RandomEqualize(1), T.ToTensor()], "RandomEqualize is not supported"),
        ([T.Resize(64), T.ToTensor()], "depends on the image"),
        ([T.CenterCrop(80), T.Resize((64, 64)), T.ToTensor()], "got CenterCrop, Resize"),
        ([T.Resize(64, max_size=80), T.CenterCrop(64), T.ToTensor()], "max_size=80"),
        ([T.ToTensor(), T.Resize((64, 64), BICUBIC)], "got bicubic"),
        ([T.Grayscale(3), T.Resize((64, 64)), T.ToTensor()], "Grayscale, in a model with 3"),
        ([T.Resize((64, 64)), T.ToTensor(), T.Normalize(0, 0)], "std"),
    ],
)
def test_unsupported_transforms_require_explicit_normalization(steps, message):
    checkpoint = save_classifier(T.Compose(steps))
    with pytest.raises(UserError, match=f"(?s){message}.*--normalize"):
        load_model(checkpoint)
    assert message in load_model(checkpoint, normalize="none").assumptions["preprocessing"]


def test_imgsz_scales_the_stored_resize_or_stretches_as_ultralytics_does():
    checkpoint = save_classifier(PIPELINES["crop"])
    pixels = generate_pixels()
    references = {
        128: T.Compose([T.Resize(146, BICUBIC), T.CenterCrop(128), *NORMALIZE]),
        (32, 96): augment.classify_transforms((32, 96), MEAN, STD),
    }
    for size, transform in references.items():
        model = load_model(checkpoint, imgsz=size)
        np.testing.assert_allclose(compute_input(model.spec, pixels), transform(Image.fromarray(pixels)), atol=1e-4)
        assert run_preprocessing_check(model).passed


def test_other_model_uses_evaluation_transforms_of_its_checkpoint():
    training_transform = T.Compose([T.RandomResizedCrop(64), *NORMALIZE])
    entries = {"transform": training_transform, "val_transform": PIPELINES["crop"]}
    torch.save({"model": create_tiny_classifier(), **entries}, "model.pt")
    model = load_model(Path("model.pt"))
    expected = PIPELINES["crop"](Image.fromarray(generate_pixels()))
    np.testing.assert_allclose(compute_input(model.spec, generate_pixels()), expected, atol=1e-4)
    assert model.normalization_source == "checkpoint"


def test_yolov5_classifier_without_transforms_gets_its_repository_default(monkeypatch):
    Path("v5_model.py").write_text(YOLOV5_SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    torch.save({"model": import_module("v5_model").ClassificationModel(), "opt": {"imgsz": 40}}, "v5.pt")
    del sys.modules["v5_model"]
    spec = load_model(Path("v5.pt"), code="v5_model.py").spec
    assert (spec.task, spec.imgsz, spec.class_names) == ("classify", (40, 40), ("nut", "bolt"))
    expected = T.Normalize(MEAN, STD)(augment.ToTensor()(augment.CenterCrop(40)(generate_pixels())))
    np.testing.assert_allclose(compute_input(spec, generate_pixels()), expected, atol=1.01 / 255 / min(STD))


def test_timm_training_arguments_override_the_pretrained_config():
    from timm.data import create_transform, resolve_data_config

    args = argparse.Namespace(img_size=48, crop_pct=0.8, interpolation="", mean=[0.1, 0.2, 0.3], std=None)
    model = load_model(save_timm_model(args=args))
    transform = create_transform(**resolve_data_config(vars(args), model=model.original_module))
    expected = transform(Image.fromarray(generate_pixels()))
    np.testing.assert_allclose(compute_input(model.spec, generate_pixels()), expected, atol=1e-4)


@pytest.mark.parametrize("library", ["timm", "stored"])
def test_check_rejects_wrong_classifier_preprocessing(library):
    model = load_model(save_timm_model() if library == "timm" else save_classifier(PIPELINES["crop"]))
    assert run_preprocessing_check(model).passed
    crop = model.spec.preprocessing.crop
    wrong_changes = [
        {"crop": replace(crop, interpolation="bilinear")},
        {"crop": replace(crop, resize_size=crop.crop_size)},
        {"crop": replace(crop, mode="squash")},
        {"crop": None},
        {"mean": (0.0,), "std": (1.0,)},
        {"mean": MEAN[::-1]},
    ]
    for changes in wrong_changes:
        with pytest.raises(CheckFailed, match=r"(?s)image\.jpg.*network input"):
            run_preprocessing_check(replace_preprocessing(model, **changes))


def test_check_rejects_stretched_detector_input():
    model = load_model(save_yolo(create_tiny_yolo(calibrated=False)))
    with pytest.raises(CheckFailed, match="differs from that of Ultralytics"):
        run_preprocessing_check(replace_preprocessing(model, resize_method="stretch"))


@pytest.mark.parametrize("corrupt", [lambda pixels: pixels[..., ::-1], np.flipud, np.rot90])
def test_check_rejects_wrong_decoding(corrupt, monkeypatch):
    model = load_model(save_yolo(create_tiny_yolo(calibrated=False)))

    def read_corrupt_image(path, spec):
        return DecodedImage(corrupt(read_image(path, spec).pixels).copy())

    monkeypatch.setattr("repvit_deploy.data.dataset.read_image", read_corrupt_image)
    with pytest.raises(CheckFailed, match="decoded pixels"):
        run_preprocessing_check(model)


@pytest.mark.parametrize("library", ["timm", "classifier", "detector", "gray detector"])
def test_check_accepts_files_that_decoders_treat_differently(library):
    if library == "timm":
        checkpoint = save_timm_model()
    else:
        head = "Classify" if library == "classifier" else "Detect"
        checkpoint = save_yolo(create_tiny_yolo(head, channels=1 if "gray" in library else 3, calibrated=False))
    model = load_model(checkpoint)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(75, 131, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    noise.save("noise.jpg", quality=30, subsampling=2, progressive=True)
    for suffix in ("jpg", "png", "webp", "tiff"):
        noise.save(f"rotated.{suffix}", exif=exif)
    for mode, suffix in [("L", "jpg"), ("CMYK", "jpg"), ("P", "png"), ("RGBA", "png"), ("RGB", "bmp"), ("RGB", "tiff")]:
        noise.convert(mode).save(f"{mode}.{suffix}")
    noise.resize((3, 2)).save("tiny.png")
    Image.fromarray(np.asarray(noise.convert("L"), np.uint16) * 16).save("12-bit.png")
    cv2.imwrite("16-bit.png", np.asarray(noise, np.uint16) * 250)
    cv2.imwrite("16-bit.tiff", np.asarray(noise, np.uint16) * 250)
    image_paths = [path for path in Path().iterdir() if path.is_file() and path.suffix != ".pt"]
    assert len(image_paths) == 15
    for path in image_paths:
        assert run_preprocessing_check(model, path).passed


def test_check_compares_the_channel_order_of_four_channel_files():
    model = load_model(save_yolo(create_tiny_yolo(channels=4, calibrated=False)))
    pixels = generate_synthetic_image(0, 4, (50, 70)).pixels
    cv2.imwrite("bands.png", pixels)
    cv2.imwritemulti("pages.tiff", list(pixels.transpose(2, 0, 1).copy()))
    assert "decoded pixels" in run_preprocessing_check(model, "bands.png").parts
    assert "decoded pixels" in run_preprocessing_check(model, "pages.tiff").parts
    with pytest.raises(CheckFailed, match="decoded pixels"):
        run_preprocessing_check(replace(model, spec=replace(model.spec, image_loader="unknown")), "bands.png")


def test_failure_of_the_library_is_recorded_instead_of_a_check(monkeypatch):
    model = load_model(save_yolo(create_tiny_yolo(calibrated=False)))
    monkeypatch.delattr(augment, "LetterBox")
    Image.fromarray(generate_pixels()).save("image.png")
    context = ExportContext(model, "auto", open_dataset(Path("image.png")), print, "")
    assert context.preprocessing_checks == []
    assert "ImportError" in context.assumptions["preprocessing check"]


def test_metadata_of_release_0_2_0_selects_its_own_crop():
    manifest_path = Path(__file__).parents[1] / "stored" / "run-3" / "run" / "manifest.json"
    document = Manifest.read(manifest_path).artifacts["model.onnx"].onnx.metadata.model_dump()
    document["resize"] = {"in_graph": False, "method": "crop", "size": (32, 32), "content": None, "pad_value": None}
    document["resize"] |= {"crop_fraction": 0.8, "interpolation": "bilinear", "antialias": True, "steps": ""}
    spec = ModelMetadata.model_validate(document).convert_to_spec()
    pixels = generate_pixels((50, 75))
    expected = Image.fromarray(pixels).resize((32, 32), Image.Resampling.BILINEAR, (17.5, 5, 57.5, 45))
    np.testing.assert_array_equal(preprocess_image(pixels, spec, (32, 32)).pixels, np.asarray(expected))
