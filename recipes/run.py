"""A run's folder: its config, its report, and the summary at the end."""

import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from recipes.monitors import Neighbours, data_of
from recipes.report import read_metrics, write_report

_ACCURACIES = {"val/knn_top1": "kNN", "val/probe_top1": "linear probe", "val/top1": "classifier"}


def new_folder_name(name: str) -> str:
    return f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunFolder(Callback):
    """Writes `config.yaml` at the start, and `report.html` however the run ends."""

    def __init__(self, folder: Path, config: str, pixel_baseline: Neighbours | None) -> None:
        self.folder, self.config, self.pixel_baseline = folder, config, pixel_baseline
        self.baselines: dict[str, float] = {}
        self.earlier: list[tuple[str, int]] = []  # runs that this one resumes, up to which step
        self._accuracies: dict[str, float] = {}
        self._started = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "config.yaml").write_text(self.config, encoding="utf-8")
            self._started = True
        if trainer.global_step > 0:
            return
        if (untrained := trainer.callback_metrics.get("val/knn_top1")) is not None:
            self.baselines["untrained encoder"] = untrained.item()
        if self.pixel_baseline and (raw := self.pixel_baseline.on_raw_pixels(trainer, pl_module)):
            self.baselines["raw pixels"] = raw

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer, pl_module, "finished")

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        cause = "" if isinstance(exception, SystemExit | KeyboardInterrupt) else f": {exception}"
        try:
            self._report(trainer, pl_module, f"interrupted{cause}")
        except Exception as error:  # must not hide the first one
            rank_zero_warn(f"could not write the report: {error}")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.is_global_zero and self.folder.exists():
            for name, accuracy in self._accuracies.items():
                print(f"{name:<32}{accuracy:>7.2%}")
            files = ", ".join(sorted(path.name for path in self.folder.iterdir()))
            print(f"Files are in {self.folder}: {files}")

    def _report(self, trainer: Trainer, module: LightningModule, outcome: str) -> None:
        if not self._started:
            return
        self._started = False
        for logger in trainer.loggers:
            logger.save()
        self._accuracies = {f"kNN top-1, {name}": value for name, value in self.baselines.items()}
        for key, name in _ACCURACIES.items():
            if key in trainer.callback_metrics and trainer.global_step > 0:
                self._accuracies[f"{name} top-1, trained"] = trainer.callback_metrics[key].item()
        write_report(
            self.folder / "report.html",
            summary=f"{type(module).__name__}, {trainer.global_step:,} steps, {outcome}",
            accuracies=self._accuracies,
            baselines=self.baselines,
            metrics=read_metrics([*self.earlier, (str(self.folder), None)]),
            model=module,
            data=data_of(trainer),
            config=self.config,
        )

    def state_dict(self) -> dict[str, Any]:
        return {"baselines": self.baselines, "earlier": self.earlier, "config": self.config}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        this_run = (str(self.folder.resolve()), trainer.global_step)
        checkpoint["callbacks"][self.state_key]["earlier"] = [*self.earlier, this_run]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.baselines, self.earlier = state_dict["baselines"], state_dict["earlier"]
        old, new = (dict(_flatten(yaml.safe_load(c))) for c in (state_dict["config"], self.config))
        for key in old | new:
            # The mixin reports the optimization's own changes.
            if old.get(key) != new.get(key) and key != "ckpt_path" and ".optimization." not in key:
                rank_zero_info(f"Changed {key}: {old.get(key)} -> {new.get(key)}")


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            yield prefix + key, value
