"""The steps from a data module's settings to images that are ready: find, measure, store."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from recipes.data.changes import changes_since, fingerprint
from recipes.data.choosing import Given, choose_inputs
from recipes.data.images import Splits
from recipes.data.named import open_named
from recipes.data.sample import Sample
from recipes.data.sources import Origin, describe
from recipes.data.storage import Storage, read_with
from recipes.data.worker_count import worker_count
from recipes.distributed import waiting_for_the_slowest
from recipes.inputs import Hold, Inputs


class _Found(NamedTuple):
    legacy: bool  # whether by release 0.1.0's rules
    splits: Splits
    sample: Sample
    fingerprint: Tensor


class _Resumed(NamedTuple):
    inputs: Inputs
    state: dict[str, Any]


@dataclass
class Loading:
    """Repeats a step only if a checkpoint or another model asks for something else."""

    origin: Origin
    download_dir: Path | None  # for a named set
    holdout: float
    given: Given
    storage: Storage
    _found: _Found | None = None
    _resumed: _Resumed | None = None
    _last_change: str | None = None

    def go_on_from(self, inputs: Inputs, state: dict[str, Any]) -> None:
        self._resumed = _Resumed(inputs, state)

    def end(self) -> None:
        self._resumed = None

    def state(self) -> dict[str, Any]:
        found = self._found
        return {"legacy_holdout": found.legacy, "images": found.fingerprint} if found else {}

    def splits(
        self,
        model: Inputs,
        hold: Hold,
        loaded: Splits | None,
        num_workers: int | None,
        trainer: Trainer | None,
    ) -> Splits:
        stored = self._resumed.state if self._resumed else {}
        is_fit = trainer is None or trainer.state.fn == "fit"
        if self._resumed:
            model, hold = self._resumed.inputs, Hold.RESUMED if is_fit else Hold.IN_USE
        keeps = hold in (Hold.IN_USE, Hold.RESUMED)
        legacy = bool(stored.get("legacy_holdout")) or (keeps and model.legacy)
        shows = trainer is None or trainer.progress_bar_callback is not None
        leads = trainer is None or trainer.is_global_zero
        if self._found is None or self._found.legacy != legacy:
            loaded = None if self._found else loaded
            self._found = self._find(legacy, shows and leads)
        _, found, sample, now = self._found

        inputs, note, doubt, _ = choose_inputs(self.given, sample, model, hold)
        if inputs.legacy and not (self.origin.is_folders or self.download_dir):
            inputs = replace(inputs, legacy=False)
        if loaded is None or loaded.train.inputs != inputs:
            loaded = found.changed(lambda images: read_with(images, inputs))
            note = note and f"; {note}"
            about = f"{describe(self.origin.root)}: {found}{note}"
            if doubt:
                rank_zero_warn(doubt)
            side = self.storage.resident_side(loaded)
            rank_zero_info(about + ("" if side else self.storage.advice(loaded, sample)))
            processes = trainer.num_devices if trainer else 1
            workers = worker_count(num_workers, loaded, trainer)
            if self.storage.cache_dir:
                with waiting_for_the_slowest(trainer):  # a node may have its cache already
                    loaded = self.storage.cached(loaded, workers * processes, shows)
            if side:
                loaded = self.storage.in_memory(loaded, side, workers, shows and leads)
            loaded = replace(loaded, note=loaded.note + note)
        if is_fit and "images" in stored:
            change = changes_since(stored["images"], now, found)
            if change and change != self._last_change:
                rank_zero_info(change)
            self._last_change = change
        return loaded

    def _find(self, legacy: bool, progress: bool) -> _Found:
        if self.download_dir:
            splits = open_named(str(self.origin.root), self.download_dir)
        else:
            splits = replace(self.origin, progress=progress).splits(self.holdout, legacy)
        sample = Sample.of(splits.train, 2 * self.storage.side)
        return _Found(legacy, splits, sample, fingerprint(splits))
