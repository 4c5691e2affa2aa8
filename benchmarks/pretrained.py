"""From published weights on CIFAR-10: distillation, few labels, adaptation and exports."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.common import against, print_machine, print_table
from benchmarks.recipe_runs import run_recipe
from recipes.embed import embed
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.features.logistic import scaling
from recipes.fit import fit

RESNET = "timm/resnet18.a1_in1k"
AT_32 = ["--data.image_size=32", "--data.eval_crop=0.875", "--data.num_workers=0"]
STUDENT = ["--config=distil", "--model.backbone=resnet_mini", "--model.teacher_size=98", *AT_32]
WITHOUT_US = """
import sys
import numpy as np, onnxruntime, timm, torch
from PIL import Image
sys.modules.update(recipes=None, toolkit=None)
folder, ours = sys.argv[1], np.load(sys.argv[2])
model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = torch.stack([prepare(Image.open(path)) for path in ours["paths"]])
runtime = onnxruntime.InferenceSession(f"{folder}/model.onnx")
with torch.no_grad():
    theirs = model(images).numpy(), runtime.run(["features"], {"images": images.numpy()})[0]
print(*(np.abs(features - ours["features"]).max() for features in theirs))
"""
Rows = list[list[str]]


def subset(root: Path, scratch: Path, per_class: int) -> Path:
    """The first training images of each class, and the whole test set."""
    if not (folder := scratch / str(per_class)).exists():
        for kind in (root / "train").iterdir():
            (target := folder / "train" / kind.name).mkdir(parents=True)
            for path in sorted(kind.iterdir())[:per_class]:
                shutil.copy(path, target)
        (folder / "test").symlink_to((root / "test").resolve())
    return folder


def distillation(root: Path, scratch: Path) -> Rows:
    words = [*STUDENT, f"--data.root={subset(root, scratch, 1000)}"]
    words += [f"--model.teacher_cache={scratch}/cache", f"--trainer.default_root_dir={scratch}"]
    start = time.monotonic()
    run = fit([*words, "--trainer.enable_progress_bar=false"])
    cached = time.monotonic() - start
    few = ["--model.online=true", "--trainer.max_steps=12", "--trainer.log_every_n_steps=1"]
    speeds = run_recipe([*words, *few, "--trainer.limit_val_batches=0"])["perf/images_per_second"]
    online = 30 * (10_000 // 128 * 128) / np.median(speeds[2:])  # its steps alone
    return [
        ["Student's kNN, %", against(100 * run.metrics["val/knn_top1"], at_least=68)],
        ["Minutes with the cache; online", f"{cached / 60:.1f}; {online / 60:.1f}"],
        ["Speed-up", against(online / cached, at_least=5)],
    ]


def logistic_regression(root: Path, scratch: Path) -> Rows:
    folder, features, labels = subset(root, scratch, 20), [], []
    result = evaluate(RESNET, folder, image_size=32)
    assert result["linear_images"] == 10_000  # as scikit-learn is scored on all
    for split in ("train", "test"):
        embed(RESNET, folder / split, output := scratch / f"{split}.npz", image_size=32)
        with np.load(output) as saved:
            features.append(saved["features"])
            labels.append([Path(path).parent.name for path in saved["paths"]])

    def score(peer: Any, train: Any, test: Any) -> float:
        return 100 * np.mean(peer.fit(train, labels[0]).predict(test) == labels[1])

    mean, divisor = (values.numpy() for values in scaling(torch.from_numpy(features[0])))
    same = LogisticRegression(C=1 / result["linear_penalty"], max_iter=2000)
    usual = make_pipeline(StandardScaler(), LogisticRegressionCV(max_iter=2000))
    alike = score(same, *((rows - mean) / divisor for rows in features))
    knn, ours = (100 * result[f"{judge}_top1"] for judge in ("knn", "linear"))
    return [
        ["Logistic regression, %, above kNN", against(ours, at_least=round(knn, 2))],
        [f"Points from scikit-learn's {alike:.2f}", against(abs(alike - ours), at_most=1)],
        ["scikit-learn with its own scaler and search", f"{score(usual, *features):.2f}"],
    ]


def fine_tuning(root: Path, scratch: Path) -> Rows:
    folder = subset(root, scratch, 20)
    linear = 100 * evaluate(RESNET, folder, image_size=32)["linear_top1"]
    words = ["--config=finetune", f"--data.root={folder}", f"--run_dir={scratch}/tuned", *AT_32]
    tuned = run_recipe([*words, "--trainer.check_val_every_n_epoch=20"])["val/top1"][-1]

    export(checkpoint := scratch / "tuned/last.ckpt", scratch / "model", onnx=True)
    embed(checkpoint, folder / "train", features := scratch / "tuned.npz")
    command = [sys.executable, "-c", WITHOUT_US, str(scratch / "model"), str(features)]
    errors = subprocess.check_output(command, text=True).split()[-2:]
    return [
        ["Fine-tuned, %", against(100 * tuned, at_least=round(linear, 2))],
        ["Largest error in timm; in ONNX Runtime", "; ".join(f"{float(e):.1e}" for e in errors)],
    ]


def adaptation(root: Path, scratch: Path, seed: int) -> Rows:
    words = ["--config=adapt", f"--data.root={subset(root, scratch, 500)}", *AT_32]
    words += [f"--seed_everything={seed}", f"--trainer.default_root_dir={scratch}"]
    first, last = run_recipe([*words, "--trainer.check_val_every_n_epoch=5"])["val/knn_top1"]
    gain = against(100 * (last - first), at_least=5)
    return [[f"Points gained by adapt, seed {seed}: {first:.2%} to {last:.2%}", gain]]


def main() -> None:
    parts = {
        "distillation": distillation,
        "logistic_regression": logistic_regression,
        "fine_tuning": fine_tuning,
        "adapt_0": lambda root, scratch: adaptation(root, scratch, 0),
        "adapt_1": lambda root, scratch: adaptation(root, scratch, 1),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True, help="a folder with train and test")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            print_table(["What", "Result"], parts[name](args.root, Path(scratch)))


if __name__ == "__main__":
    main()
