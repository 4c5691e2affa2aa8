"""`run_onnx.py` as a short program: `python onnx_loop.py MODEL IMAGE...`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

_BATCH = 8


class Loop:
    def __init__(self, graph: str | Path) -> None:
        self.session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        settings = json.loads(self.session.get_modelmeta().custom_metadata_map["settings"])
        self.size, self.crop = settings["input_size"], settings["eval_crop"]
        self.mean, self.std = (255 * np.array(settings[key], "f4") for key in ("mean", "std"))

    def prepare(self, path: str | Path) -> np.ndarray:
        image = Image.open(path).convert("RGB")
        scale = int(self.size / self.crop) / min(image.size)
        width, height = (round(side * scale) for side in image.size)
        left, top = (width - self.size) // 2, (height - self.size) // 2
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        square = np.asarray(image.crop((left, top, left + self.size, top + self.size)), "f4")
        return ((square - self.mean) / self.std).transpose(2, 0, 1)

    def classify(self, paths: Sequence[str | Path]) -> list[int]:
        batch = np.stack([self.prepare(path) for path in paths])
        return self.session.run(["logits"], {"images": batch})[0].argmax(axis=1).tolist()


if __name__ == "__main__":
    loop, names = Loop(sys.argv[1]), sys.argv[2:]
    for start in range(0, len(names), _BATCH):
        print(*loop.classify(names[start : start + _BATCH]), sep="\n")
