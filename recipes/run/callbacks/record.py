"""A run's folder: its config, its report, and the summary at the end."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from recipes.config.stored_run import STATE_KEY, RunState, StoredRun
from recipes.data import ImageData
from recipes.data.splits.sides import Splits
from recipes.features.scores import describe_counts
from recipes.process.hardware import describe_machine
from recipes.process.state import ignore_needless_warnings
from recipes.run import run_dir
from recipes.run.callbacks.best import BestCheckpoint
from recipes.run.callbacks.monitors import RecipeKNN
from recipes.run.callbacks.verdict import (
    Figure,
    about_the_best,
    figures,
    harm,
    knn_baselines,
    starts,
)
from recipes.run.report import read_metrics, write_report
from recipes.support.paths import CHECKPOINT, CONFIG
from recipes.support.secrets import without_secrets
from recipes.support.summary import format_summary, printable
from recipes.support.yaml_text import OBJECTS, config_text, parse_config
from toolkit.callbacks import NoiseScaleMonitor, SpikeGuard
from toolkit.errors import MissingFile
from toolkit.support.files import write_atomically
from toolkit.support.lightning_internals import callbacks_of, find_callback, spawns_all_ranks


class RunRecord(Callback):
    """Writes `config.yaml` at the start, and `report.html` however the run ends.

    A run that was stopped after its last step trains no more when it is resumed. Its report is
    then written after a `validate`.
    """

    def __init__(
        self,
        folder: Path,
        state: RunState,
        settings: dict[str, Any],
        stored: StoredRun | None,
        pixel_baseline: bool,
    ) -> None:
        self.settings, self._config = without_secrets(settings), config_text(settings)
        parse_config(self._config, "the run's config")  # refuse now what a resume could not read
        shared = self._config if self.settings == settings else config_text(self.settings)
        state = replace(state, config=shared)
        self.folder, self.state, self.stored = folder, state, stored
        self.pixel_baseline = pixel_baseline
        self.is_in_place = stored is not None and stored.path == folder / CHECKPOINT
        self.baselines = dict(stored.state.baselines) if stored else {}
        if stored:
            earlier = stored.state.earlier[:-1] if self.is_in_place else stored.state.earlier
            began_with = stored.state.packaged_configs or state.packaged_configs
            self.state = replace(state, earlier=earlier, packaged_configs=began_with)
        self._figures: list[Figure] = []
        self._verdict: list[str] = []
        self._is_open = self._owes_report = self._trained = False

    @property
    def changes(self) -> dict[str, tuple[Any, Any]]:
        """Old and new values. A setting that the stored run lacked is no change."""
        before = without_secrets(self.stored.settings) if self.stored else {}
        changes = dict(_differences(before, self.settings))
        changes.pop("ckpt_path", None)
        return changes

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if spawns_all_ranks(trainer.strategy.launcher):  # a new process, which has no filters
            ignore_needless_warnings()
        self.folder, resumes = trainer.strategy.broadcast((self.folder, self.stored is not None))
        if resumes != (self.stored is not None):
            raise MissingFile(f"{self.folder} must be on a disk that all machines share")

    def summary(self, trainer: Trainer, method: Any) -> str:
        device, splits = trainer.strategy.root_device, _splits_of(method)
        workers = method.data.training_workers
        machine = describe_machine(device, trainer.precision, workers, trainer.world_size)
        rows = method.describe() | {"Machine": machine, "Folder": str(self.folder)}
        if counts := splits and splits.class_counts():
            rows["Classes"] = describe_counts(counts)
        if self.stored:
            rows["Resumes"] = f"{self.stored.path} at step {self.stored.step:,}, with its settings"
        return format_summary(rows)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            print(self.summary(trainer, pl_module), flush=True)
        for key, (old, new) in self.changes.items():
            if ".optimization." not in key:  # the mixin reports those
                rank_zero_info(f"Changed {key}: {old} -> {new}")
        had = self.stored.state.objects if self.stored else []
        if missing := ", ".join(key for key in had if key not in self.state.objects):
            rank_zero_warn(f"this run goes on without the {missing} that it had in Python")
        # This may take long, and SIGTERM ends the process at once only until training starts.
        knn = None if self.stored else _knn_of(trainer)
        if knn and (taught := knn.on_the_teacher(pl_module)) is not None:
            self.baselines["teacher"] = taught

    def _open(self, trainer: Trainer) -> None:
        """Write `config.yaml`. That changes the folder, so it waits for all refusals."""
        if trainer.is_global_zero and not (self._is_open or trainer.fast_dev_run):  # type: ignore[attr-defined]
            self.folder.mkdir(parents=True, exist_ok=True)
            run_dir.mark_unfinished(self.folder)
            run_dir.note_earlier_folders(self.folder, self.state.earlier)
            text, objects = self._config, ", ".join(self.state.objects)
            if objects:
                text += f"{OBJECTS}{objects}\n"
            write_atomically(self.folder / CONFIG, text.encode(), private=True)
            self._is_open = self._owes_report = True

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step > 0:
            return
        if pl_module.was_given_weights and not pl_module.plan.classes:
            rank_zero_info(
                "Without labels, nothing shows whether this run improves on its starting weights. "
                "A few for each class would do: give them as --data.labels."
            )
        knn = _knn_of(trainer) if self.pixel_baseline else None
        if knn and (raw := knn.on_raw_pixels(trainer, pl_module)):
            self.baselines["raw pixels"] = raw

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer)
        if trainer.global_step == 0:  # after the module's on_train_start, which scores its start
            self.baselines = starts(pl_module, trainer.callback_metrics) | self.baselines
        if trainer.is_global_zero:
            run_dir.note_checkpoint(self.folder)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._open(trainer)
        self._trained = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._trained:
            self._finish(trainer, pl_module)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, SystemExit) and not self._trained:
            return  # nothing new to report, and a scheduler is waiting
        is_stop = isinstance(exception, SystemExit | KeyboardInterrupt)
        cause = "" if is_stop else f" by {type(exception).__name__}"  # its text may name a file
        try:
            self._report(trainer, pl_module, f"interrupted{cause}")
        except Exception as error:  # must not hide the first one
            rank_zero_warn(f"could not write the report: {error}")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "validate" and self.stored and not self._trained:
            self._open(trainer)
            self._finish(trainer, pl_module)
        if trainer.is_global_zero and run_dir.has_finished(self.folder):
            for title, accuracy, details in self._figures:
                print(f"{title:<32}{accuracy:>7.2%}  {details}".rstrip())
            for line in self._verdict:
                print(line)
            files = ", ".join(sorted(path.name for path in self.folder.glob("[!.]*")))
            print(printable(f"Files are in {self.folder}: {files}"))

    def _finish(self, trainer: Trainer, module: LightningModule) -> None:
        if self._owes_report:
            self._report(trainer, module, "finished")
            run_dir.mark_finished(self.folder, self.settings, last_metrics(trainer))

    def _report(self, trainer: Trainer, module: LightningModule, outcome: str) -> None:
        if not self._owes_report:
            return
        self._owes_report = False
        step = trainer.global_step or (self.stored.step if self.stored else 0)
        for logger in trainer.loggers:
            logger.save()
        metrics = last_metrics(trainer)
        is_whole = trainer.limit_val_batches == 1 and isinstance(trainer.limit_val_batches, float)
        splits = _splits_of(module)
        self._figures = figures(metrics if step else {}, self.baselines, splits, is_whole)
        if outcome == "finished":
            self._give_verdict(trainer, module, metrics)
        guard = find_callback(trainer, SpikeGuard)
        write_report(
            self.folder / "report.html",
            summary=f"{type(module).__name__}, {step:,} steps, {outcome}",
            accuracies=self._figures,
            verdict=self._verdict,
            spikes=[str(event) for event in guard.events] if guard else [],
            baselines=knn_baselines(self.baselines),
            advice=[c.advice() for c in callbacks_of(trainer) if isinstance(c, NoiseScaleMonitor)],
            metrics=read_metrics([*self.state.earlier, (str(self.folder), None)]),
            model=module,
            config=self.state.config,
        )

    def _give_verdict(self, trainer: Trainer, module: Any, metrics: dict[str, float]) -> None:
        best = next((c.best for c in callbacks_of(trainer) if isinstance(c, BestCheckpoint)), None)
        losses = harm(module, metrics, self.baselines, self.state.packaged_configs)
        self._verdict = losses + about_the_best(module, metrics, best, _splits_of(module))
        if losses:
            rank_zero_warn(losses[0])

    @property
    def state_key(self) -> str:
        return STATE_KEY  # or Lightning takes what is stored there for a missing callback's

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        earlier = [*self.state.earlier, (str(self.folder.resolve()), trainer.global_step)]
        now = {"baselines": self.baselines, "precision": trainer.precision, "earlier": earlier}
        checkpoint["callbacks"][STATE_KEY] = (
            vars(self.state) | now | {"working_dir": str(Path.cwd())}
        )


def last_metrics(trainer: Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def _splits_of(method: Any) -> Splits | None:
    return method.data.splits if isinstance(method.data, ImageData) else None


def _knn_of(trainer: Trainer) -> RecipeKNN | None:
    return find_callback(trainer, RecipeKNN)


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
