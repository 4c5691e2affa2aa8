"""A run's folder: its config, its report, and the summary at the end."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from recipes.data.module import data_of
from recipes.run import run_dir
from recipes.run.best import BestCheckpoint
from recipes.run.catalogue import EDITION
from recipes.run.hardware import describe_set_up
from recipes.run.monitors import RecipeKNN
from recipes.run.report import read_metrics, write_report
from recipes.run.stored_run import STATE_KEY, StoredRun
from recipes.run.verdict import AT_THE_START, UNTRAINED, about_the_best, harm
from toolkit.callbacks import NoiseScaleMonitor
from toolkit.errors import MissingFile
from toolkit.support.files import write_whole
from toolkit.support.lightning_internals import callbacks_of

_ACCURACIES = {"val/knn_top1": "kNN", "val/probe_top1": "linear probe", "val/top1": "classifier"}


class RunRecord(Callback):
    """Writes `config.yaml` at the start, and `report.html` however the run ends.

    A run that was stopped after its last step trains no more when it is resumed. Its report is
    then written after a `validate`.
    """

    def __init__(
        self,
        folder: Path,
        config: str,
        pixel_baseline: RecipeKNN | None,
        stored: StoredRun | None,
        objects: list[str],
    ) -> None:
        self.folder, self.config, self.pixel_baseline = folder, config, pixel_baseline
        self.objects = objects  # settings that were given in Python, which the config lacks
        self.stored, state = stored, stored.state if stored else {}
        self.baselines: dict[str, float] = state.get("baselines", {})
        # Other folders that this run has used, up to which step.
        self.earlier: list[tuple[str, int]] = state.get("earlier", [])
        if stored and stored.path == folder / run_dir.CHECKPOINT:
            self.earlier = self.earlier[:-1]
        self._accuracies: dict[str, float] = {}
        self._verdict: list[str] = []
        self._owes_report = self._trained = False

    @property
    def changes(self) -> dict[str, tuple[Any, Any]]:
        """Old and new values. A setting that the stored run's release lacked is no change."""
        old = self.stored.settings if self.stored else {}
        changes = dict(_differences(old, yaml.safe_load(self.config)))
        changes.pop("ckpt_path", None)
        for key in ("trainer.precision", "data.num_workers"):
            if key in changes and changes[key][1] is None:  # left to us
                del changes[key]
        return changes

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder, resumes = trainer.strategy.broadcast((self.folder, self.stored is not None))
        if resumes != (self.stored is not None):
            raise MissingFile(f"{self.folder} must be on a disk that all machines share")
        for key, (old, new) in self.changes.items() if stage == "fit" else ():
            if ".optimization." not in key:  # the mixin reports those
                rank_zero_info(f"Changed {key}: {old} -> {new}")
        if stage == "fit":
            rank_zero_info(describe_set_up(trainer, data_of(trainer).training_workers))
        had = self.stored.state.get("objects", []) if self.stored and stage == "fit" else []
        if missing := [key for key in had if key not in self.objects]:
            rank_zero_warn(
                f"this run goes on without the {', '.join(missing)} that it had in Python"
            )

    def _open(self, trainer: Trainer) -> None:
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.folder.mkdir(parents=True, exist_ok=True)
            run_dir.mark_unfinished(self.folder)
            note = f"# Given as objects in Python: {', '.join(self.objects)}\n" * bool(self.objects)
            write_whole(self.folder / run_dir.CONFIG, (self.config + note).encode())
            self._owes_report = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer)
        if trainer.global_step > 0:
            return
        if (start := trainer.callback_metrics.get("val/knn_top1")) is not None:
            self.baselines[AT_THE_START if pl_module.pretrained else UNTRAINED] = start.item()
        elif pl_module.was_given_weights and not data_of(trainer).can_evaluate:
            rank_zero_info(
                "Without labels, nothing shows whether this run improves on its starting weights. "
                "A few for each class would do: give them as --data.labels."
            )
        for knn in (c for c in callbacks_of(trainer) if isinstance(c, RecipeKNN)):
            if (taught := knn.on_the_teacher(trainer, pl_module)) is not None:
                self.baselines["teacher"] = taught
        if self.pixel_baseline and (raw := self.pixel_baseline.on_raw_pixels(trainer, pl_module)):
            self.baselines["raw pixels"] = raw

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._trained = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._trained:
            self._finish(trainer, pl_module)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, SystemExit) and not self._trained:
            return  # nothing new to report, and a scheduler is waiting
        cause = "" if isinstance(exception, SystemExit | KeyboardInterrupt) else f": {exception}"
        try:
            self._report(trainer, pl_module, f"interrupted{cause}")
        except Exception as error:  # must not hide the first one
            rank_zero_warn(f"could not write the report: {error}")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "validate" and self.stored and not self._trained:
            self._open(trainer)
            self._finish(trainer, pl_module)
        if trainer.is_global_zero and run_dir.has_finished(self.folder):
            for name, accuracy in self._accuracies.items():
                print(f"{name:<32}{accuracy:>7.2%}")
            print(*self._verdict, sep="\n", end="\n" * bool(self._verdict))
            files = ", ".join(sorted(path.name for path in self.folder.glob("[!.]*")))
            print(f"Files are in {self.folder}: {files}")

    def _finish(self, trainer: Trainer, module: LightningModule) -> None:
        if self._owes_report:
            self._report(trainer, module, "finished")
            run_dir.mark_finished(self.folder, yaml.safe_load(self.config))

    def _report(self, trainer: Trainer, module: LightningModule, outcome: str) -> None:
        if not self._owes_report:
            return
        self._owes_report = False
        step = trainer.global_step or (self.stored.step if self.stored else 0)
        for logger in trainer.loggers:
            logger.save()
        self._accuracies = {f"kNN top-1, {name}": value for name, value in self.baselines.items()}
        for key, name in _ACCURACIES.items():
            if key in trainer.callback_metrics and step > 0:
                self._accuracies[f"{name} top-1, trained"] = trainer.callback_metrics[key].item()
        if outcome == "finished":
            self._judge(trainer, module)
        write_report(
            self.folder / "report.html",
            summary=f"{type(module).__name__}, {step:,} steps, {outcome}",
            accuracies=self._accuracies,
            verdict=self._verdict,
            baselines=self.baselines,
            advice=[c.advice() for c in callbacks_of(trainer) if isinstance(c, NoiseScaleMonitor)],
            metrics=read_metrics([*self.earlier, (str(self.folder), None)]),
            model=module,
            data=data_of(trainer),
            config=self.config,
        )

    def _judge(self, trainer: Trainer, module: LightningModule) -> None:
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        best = next((c.best for c in callbacks_of(trainer) if isinstance(c, BestCheckpoint)), None)
        losses = harm(module, metrics, self.baselines)
        self._verdict = losses + about_the_best(module, metrics, best)
        for line in losses[:1]:
            rank_zero_warn(line)

    @property
    def state_key(self) -> str:
        return STATE_KEY  # or Lightning takes what is stored there for a missing callback's

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """`StoredRun` reads this back."""
        checkpoint["callbacks"][STATE_KEY] = {
            "baselines": self.baselines,
            "earlier": [*self.earlier, (str(self.folder.resolve()), trainer.global_step)],
            "config": self.config,
            "precision": trainer.precision,
            "objects": self.objects,
            "edition": self.stored.edition if self.stored else EDITION,
            "working_dir": str(Path.cwd()),
        }


def _differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, tuple[Any, Any]]]:
    lists = isinstance(old, list) and isinstance(new, list) and len(old) == len(new)
    if lists and any(isinstance(item, dict) for item in old):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict) and not path.endswith("backbone_args"):
        for key in (key for key in old if key in new):
            inner = path if key == "init_args" else f"{path}.{key}".lstrip(".")
            yield from _differences(old[key], new[key], inner)
    elif old != new:
        yield path, (old, new)
