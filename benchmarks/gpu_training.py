"""Train a ResNet-18 and a ViT briefly in bf16: do they learn, how fast, and do they wait for data?

Run again, it goes on from each config's last checkpoint. Unknown options go to `layerwise fit`.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch

from benchmarks.common import against, print_machine, print_table
from benchmarks.recipe_runs import run_recipe
from recipes.encoder import read_checkpoint
from recipes.run.report import read_metrics

CONFIGS = ("cifar10/simclr_resnet18", "cifar10/mocov3_vit")


def check(config: str, args: argparse.Namespace, overrides: list[str]) -> list[str]:
    folder = args.folder / Path(config).name
    saved = sorted(folder.glob("*/last.ckpt"), key=lambda path: path.stat().st_mtime)
    if not saved or read_checkpoint(saved[-1])["global_step"] < args.steps:
        warmup = {"warmup_epochs": None, "warmup_steps": args.steps // 10}
        run_recipe([
            *("--config", config, f"--data.root={args.root}", "--trainer.devices=1"),
            *(f"--trainer.default_root_dir={folder}", "--trainer.precision=bf16-mixed"),
            *(f"--trainer.max_steps={args.steps}", "--trainer.check_val_every_n_epoch=1000"),
            f"--model.optimization.schedule.init_args={json.dumps(warmup)}",
            "--checkpoint.every_n_minutes=0.5",
            *([f"--ckpt_path={saved[-1]}"] if saved else []),
            *overrides,
        ])  # fmt: skip
    metrics = read_metrics((str(run), None) for run in sorted(folder.iterdir()))
    untrained, *_, trained = (100 * value for value in metrics["val/knn_top1"][1])
    rate, wait = (
        statistics.median(metrics[f"perf/{k}"][1]) for k in ("images_per_second", "data_wait")
    )
    gain = against(trained - untrained, at_least=5)
    return [config, f"{trained:.1f}", gain, f"{rate:,.0f}", against(100 * wait, at_most=5)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="cifar10", help="a folder, or the name of a data set")
    parser.add_argument("--configs", nargs="+", default=CONFIGS)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--folder", type=Path, default=Path("runs/gpu-check"))
    args, overrides = parser.parse_known_args()
    print_machine("cuda" if torch.cuda.is_available() else "cpu")
    rows = [check(config, args, overrides) for config in args.configs]
    print_table(["Config", "kNN, %", "Gain", "Images per second", "Waiting for data, %"], rows)
    if any("missed" in row[2] for row in rows):
        raise SystemExit("a model did not learn")


if __name__ == "__main__":
    main()
