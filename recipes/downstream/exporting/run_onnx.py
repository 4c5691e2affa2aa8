"""Run model.onnx on image files. This needs only onnxruntime, NumPy and Pillow.

`python run_onnx.py IMAGE...` prints each one's path, class and probability; or its features, for a
model without a classifier. In a program of your own, use `Model`.
"""

import json
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

MODEL = Path(__file__).with_name("model.onnx")
MAX_AT_ONCE = 16  # images
LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


class Model:
    """The exported model. Each call uses `threads` threads, by default one for each core."""

    def __init__(self, path: str | Path = MODEL, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.settings = json.loads(self.session.get_modelmeta().custom_metadata_map["settings"])

    def run(self, output: str, path: str | Path) -> np.ndarray:
        return self.session.run([output], {"images": prepare(path, self.settings)[None]})[0][0]

    def features(self, path: str | Path) -> np.ndarray:
        return self.run("features", path)

    def classify(self, path: str | Path) -> tuple[str, float]:
        """The likeliest class, and its probability."""
        logits = self.run("logits", path)
        best = logits.argmax()
        rivals = np.array([logits[best], 0]) if self.settings["multi_label"] else logits
        return self.settings["classes"][best], math.exp(logits[best] - np.logaddexp.reduce(rivals))


def prepare(path: str | Path, settings: dict[str, Any]) -> np.ndarray:
    """The network's input for one file: float32, channels first."""
    values = square(read(path, settings), settings)
    top = 255 if values.dtype == np.uint8 else 1
    mean, std = (
        top * np.array(settings[key], np.float32)[:, None, None] for key in ("mean", "std")
    )
    return (values.transpose(2, 0, 1).astype(np.float32, order="C") - mean) / std


def read(path: str | Path, settings: dict[str, Any]) -> np.ndarray:
    """Read a file upright and on white, as height x width x channels of uint8 or floats."""
    with Image.open(path) as image:
        has_high_depth = image.mode.startswith(("I", "F"))
        if settings["channels"] not in (1, 3) or is_misread(image, settings["deep"]):
            raise ValueError(f"Pillow cannot read {path} as this model needs: prepare it yourself")
        if not settings["resizing"]:  # a large JPEG is decoded at a smaller scale
            image.draft(None, (math.ceil(2 * settings["input_size"] / settings["eval_crop"]),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
    is_plain = image.mode == "RGB" and not image.has_transparency_data
    if is_plain and settings["channels"] == 3 and not settings["intensity"]:
        return np.asarray(image)
    opacity: Any = 1
    if has_high_depth:
        values = np.asarray(image, np.float32)[..., None]
    else:
        rgba = np.asarray(image.convert("RGBA"), np.float32)
        values, opacity = rgba[..., :3], rgba[..., 3:] / 255
        values = values @ LUMA if settings["channels"] == 1 else values

    if settings["intensity"] and settings["deep"] == has_high_depth:
        low, high = np.array(settings["intensity"], np.float32).T
    else:
        low, high = 0, 1 if image.mode == "F" else 65535 if has_high_depth else 255
        if values.min() < low or values.max() > high + 0.001:
            raise ValueError(f"the values of {path} are not from 0 to {high}")
    values = np.nan_to_num((values - low) / (high - low)).clip(0, 1)
    values = 1 - (1 - values) * opacity
    values = np.broadcast_to(values, (*values.shape[:2], settings["channels"]))
    return values if settings["intensity"] or has_high_depth else np.rint(255 * values).astype("u1")


def is_misread(image: Any, needs_depth: bool) -> bool:
    """Whether Pillow drops pages or bits of this file, or hides the range of its values."""
    if image.format == "TIFF" and image.n_frames > 1:
        return True
    if image.mode == "I" or ";12" in str(image.tile):
        return True
    has_more_bits = ";16" in str(image.tile) or image.format == "PPM"
    return needs_depth and has_more_bits and not image.mode.startswith(("I", "F"))


def square(values: np.ndarray, settings: dict[str, Any]) -> np.ndarray:
    size, fraction, resizing = settings["input_size"], settings["eval_crop"], settings["resizing"]
    shape = values.shape[:2]
    if not resizing:
        side = max(round(min(shape) * fraction), 1)
        return resized(centre(values, side, False), size, size, "bilinear")
    side = math.floor(size / fraction + 1e-9)
    if settings["crop_mode"] == "border":
        height, width = (max(round(own / (max(shape) / side)), 1) for own in shape)
    elif settings["crop_mode"] == "squash":
        height = width = side
    else:
        height, width = (int(side * own / min(shape)) for own in shape)
    values = resized(values, height, width, resizing["interpolation"])

    mean = np.array(settings["mean"])
    canvas = np.empty((max(height, size), max(width, size), len(mean)), values.dtype)
    canvas[:] = np.rint(255 * mean) if values.dtype == np.uint8 else mean
    top, left = max(size - height, 0) // 2, max(size - width, 0) // 2
    canvas[top : top + height, left : left + width] = values
    return centre(canvas, size, resizing["rounds_down"])


def resized(values: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    mode = Image.Resampling[interpolation.upper()]
    if values.dtype == np.uint8 and values.shape[2] == 3:
        return np.asarray(Image.fromarray(values).resize((width, height), mode))
    planes = [
        Image.fromarray(one).resize((width, height), mode) for one in values.transpose(2, 0, 1)
    ]
    values = np.stack([np.asarray(plane) for plane in planes], axis=2)
    return values if values.dtype == np.uint8 else values.clip(0, 1)


def centre(values: np.ndarray, side: int, rounds_down: bool) -> np.ndarray:
    margins = (own - side for own in values.shape[:2])
    top, left = (margin // 2 if rounds_down else round(margin / 2) for margin in margins)
    return values[top : top + side, left : left + side]


def main(names: list[str]) -> None:
    """Give each core images of its own, which is faster than all cores on each image."""
    cores = min(os.cpu_count() or 1, MAX_AT_ONCE)
    is_many = len(names) >= cores
    model = Model(threads=(os.cpu_count() or 1) // cores if is_many else 0)
    work: Any = model.classify if model.settings["classes"] else model.features
    with ThreadPoolExecutor(cores if is_many else 1) as pool:
        for name, result in zip(names, pool.map(work, names), strict=True):
            print(name, *result, sep="\t")


if __name__ == "__main__":
    main(sys.argv[1:])
