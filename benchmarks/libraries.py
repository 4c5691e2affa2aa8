"""Published models and their exports, against their own libraries. It downloads and installs."""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks.common import photo, print_table
from benchmarks.pretrained import RESNET, subset
from recipes.embed import embed
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.fit import fit
from recipes.predict import predict

DINOV2, VIT = "facebook/dinov2-small", "google/vit-base-patch16-224"
IN_TRANSFORMERS = """
import json, sys
import torch, transformers
from PIL import Image
model, report = transformers.AutoModel.from_pretrained(sys.argv[1], output_loading_info=True)
by_torch = sys.argv[2] == "torch"
processor = transformers.AutoImageProcessor.from_pretrained(sys.argv[1], use_fast=by_torch)
with torch.no_grad():
    output = model(**processor(list(map(Image.open, sys.argv[3:])), return_tensors="pt"))
is_resnet = model.config.model_type == "resnet"
features = output.pooler_output.flatten(1) if is_resnet else output.last_hidden_state[:, 0]
print(json.dumps([transformers.__version__, len(report["missing_keys"]), features.tolist()]))
"""


def our_features(model: Any, folder: Path) -> tuple[list[str], Any]:
    with tempfile.TemporaryDirectory() as scratch:
        embed(model, folder, output := Path(scratch, "features.npz"), num_workers=0)
        with np.load(output) as saved:
            return saved["paths"].tolist(), saved["features"]


def error(ours: Any, theirs: Any) -> str:
    """The largest for any image, relative to its features' length."""
    errors = np.linalg.norm(ours - np.asarray(theirs), axis=1) / np.linalg.norm(ours, axis=1)
    return f"{errors.max():.0e}"


def in_transformers(
    model: Any, resizer: str, paths: list[str], packages: Path | None = None
) -> Any:
    environment = os.environ | ({"PYTHONPATH": str(packages)} if packages else {})
    command = [sys.executable, "-c", IN_TRANSFORMERS, str(model), resizer, *paths]
    return json.loads(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL))


def write_photos(scratch: Path) -> Path:
    (folder := scratch / "photos").mkdir(exist_ok=True)
    for name, size in {"a.png": (323, 240), "b.png": (91, 131), "c.jpg": (3001, 4003)}.items():
        photo().resize(size).save(folder / name)
    return folder


@torch.no_grad()
def features(root: Path, scratch: Path) -> None:
    folder, rows = write_photos(scratch), []
    for name in (RESNET, "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"):
        paths, ours = our_features(name, folder)
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        rows.append(
            [name, error(ours, model(torch.stack([prepare(Image.open(p)) for p in paths])))]
        )
    for name in (DINOV2, VIT, "microsoft/resnet-50"):
        paths, ours = our_features(name, folder)
        errors = (error(ours, in_transformers(name, one, paths)[2]) for one in ("Pillow", "torch"))
        rows.append([name, "; ".join(errors)])
    print_table(["Model", "Error, with Pillow; with torch"], rows)


def exports(root: Path, scratch: Path) -> None:
    folder, old, rows = write_photos(scratch), scratch / "old", []
    install = [sys.executable, "-m", "pip", "install", "-q", "--target", str(old)]
    subprocess.run([*install, "transformers==4.57.*", f"numpy=={np.__version__}"], check=True)
    for name in (DINOV2, VIT, "facebook/vit-mae-base"):
        export(name, exported := scratch / "exports" / Path(name).name)
        paths, ours = our_features(name, folder)
        for packages in (old, None):
            version, missing, theirs = in_transformers(exported, "Pillow", paths, packages)
            rows.append([exported.name, version, missing, error(ours, theirs)])
    print_table(["Export", "transformers", "Missing weights", "Error"], rows)


def onnx(root: Path, scratch: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", str(scratch / "bare")], check=True)
    python, rows = str(scratch / "bare/bin/python"), []
    subprocess.run([python, "-m", "pip", "install", "-q", "onnxruntime", "pillow"], check=True)
    labelled, new = subset(root, scratch, 20) / "train", subset(root, scratch, 100) / "train"
    data = {"root": labelled, "image_size": 24, "batch_size": 32}
    own = fit("quickstart", data=data, trainer={"max_steps": 20}, run_dir=scratch / "run")
    for number, (name, size) in enumerate([(RESNET, 64), (DINOV2, 56), (own.checkpoint, 24)]):
        fitted, exported = scratch / f"fitted{number}", scratch / f"onnx{number}"
        evaluate(str(name), labelled, image_size=size, save=fitted)
        export(fitted, exported, onnx=True)
        predict(fitted, new, table := scratch / f"{number}.csv")
        with table.open() as file:
            ours = {row["path"]: row["class"] for row in csv.DictReader(file)}
        output = subprocess.check_output([python, str(exported / "run_onnx.py"), *ours], text=True)
        theirs = dict(line.split("\t")[:2] for line in output.splitlines())
        rows.append([Path(str(name)).name, len(ours), len(ours.items() & theirs.items())])
    print_table(["Model", "Images", "With predict's class"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (features, exports, onnx)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True, help="a folder with train and test")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            parts[name](args.root, Path(scratch))


if __name__ == "__main__":
    main()
