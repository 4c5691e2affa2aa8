"""Build a run's model, data and Trainer from a request, and train."""

import secrets
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import seed_everything

from recipes.config.parse import RUNS, instantiate, parse, parser, print_help, takes_argument
from recipes.config.request import Request
from recipes.config.stored_run import RunState, StoredRun, merged_settings
from recipes.distributed import among
from recipes.encoder import Encoder
from recipes.encoder.budget import within
from recipes.methods import Method
from recipes.process.hardware import check_usable
from recipes.process.signals import supervised
from recipes.run import run_dir
from recipes.run.callbacks.record import RunRecord
from recipes.run.report import read_metrics
from recipes.run.trainer import build_trainer, requeue_signal, saves_checkpoints
from recipes.support.paths import CHECKPOINT
from recipes.support.secrets import without_secrets
from recipes.support.yaml_text import HEADER, parse_config
from toolkit.errors import BadValue
from toolkit.support.lightning_arguments import as_parsed_arguments
from toolkit.support.lightning_internals import skip_prepare_data
from toolkit.support.trial import mark_as_trial


class Runner:
    """Has `model`, `datamodule` and `trainer`. `run` trains."""

    stored: StoredRun | None
    _stamp: str | None  # of the folder's checkpoint, as it was read

    def __init__(self, request: Request) -> None:
        if request.help_words:
            print_help(request.help_words)
        request.check()
        self.request, self._trained = request, False
        settings, checkpoint = self._find_the_run()
        self.config = config = parse(settings)
        config.ckpt_path = config.run_dir = None  # a config.yaml with them could start no other run
        if config.seed_everything is not False:
            seed = None if config.seed_everything is True else config.seed_everything
            config.seed_everything = seed_everything(seed, workers=True, verbose=False)
        text = HEADER + parser().dump(config, skip_none=False, skip_validation=True)
        if request.prints_config:
            print(text, end="")
            raise SystemExit(0)
        self.settings = parse_config(text, "the run's config")

        parts = instantiate(config)
        self.datamodule = parts.data(**request.objects_in("data"))
        if checkpoint and (data_state := checkpoint.get(type(self.datamodule).__qualname__)):
            self.datamodule.keep_split(data_state)  # before anything is set up for another
        for key, value in request.objects_in("trainer").items():
            parts.trainer[key] = value
        if request.path("run_dir") and not saves_checkpoints(parts.trainer):
            raise BadValue("run_dir needs checkpoints, which the trainer's settings turn off")
        run_id = self.stored.state.id if self.stored else secrets.token_hex(8)
        shared = HEADER + yaml.safe_dump(without_secrets(self.settings), sort_keys=False)
        state = RunState(shared, request.packaged_configs, list(request.objects), run_id)
        self._record = RunRecord(self._folder, state, text, self.stored, parts.pixel_baseline)
        self._requeue_signal = requeue_signal(parts.trainer)
        self.trainer = build_trainer(parts, self._record, checkpoint)
        if self.settings["data"]["image_size"]:  # at which the model is about to be tried
            self.datamodule.check_batch_limit(self.trainer)
        self.model = self._build_model(parts)

    def _find_the_run(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Choose the folder, and return the settings and the checkpoint to resume from."""
        request, path = self.request, self.request.checkpoint()
        given = request.path("run_dir")
        self._stamp = run_dir.checkpoint_stamp(given) if given else None
        self.stored, checkpoint = StoredRun.read(path) if path else (None, None)
        settings = merged_settings(request, self.stored)
        trainer = settings.get("trainer")
        root = trainer.get("default_root_dir", RUNS) if isinstance(trainer, dict) else RUNS
        root = Path(str(root or ".")).expanduser()
        fixed = given or run_dir.job_folder(root, request.name, request.fingerprint)
        self._folder = fixed or run_dir.new_folder(root, request.name)
        if fixed and (fixed / CHECKPOINT).exists() and path != fixed / CHECKPOINT:  # a requeued job
            self._stamp = run_dir.checkpoint_stamp(fixed)
            self.stored, checkpoint = StoredRun.read(fixed / CHECKPOINT)
            settings = merged_settings(request, self.stored)
        return settings, checkpoint

    def _build_model(self, parts: Namespace) -> Method:
        stored, spec, changes = self.stored, self.settings["model"], {}
        arguments = spec.get("init_args", {}) | spec.get("dict_kwargs", {})
        if takes_argument(parts.model.func, "image_size"):
            size = self.settings["data"]["image_size"]
            changes["image_size"] = size or (stored and stored.encoder["image_size"])
        if stored and arguments.get("pretrained"):
            changes |= stored.backbone_in_place_of_pretrained(bool(arguments.get("backbone")))
        with within(stored.budget if stored else None):
            model = parts.model(**changes | self.request.objects_in("model"))
        if stored:  # before the data is set up, which then measures nothing
            model.restore_preprocessing(stored.encoder, str(stored.path), resumes=True)
        model.hparams.clear()
        model.hparams.update(as_parsed_arguments(spec["class_path"], arguments | changes))
        model.run_settings = self.settings
        if (self.settings["trainer"].get("max_epochs") or 0) < self.request.packaged_epochs:
            mark_as_trial(model)
        return model

    def run(self) -> None:
        claims = self.trainer.is_global_zero and not self.config.trainer.fast_dev_run
        with (
            supervised(self.trainer.strategy.launcher, self._requeue_signal),
            run_dir.claim(self._folder, self._stamp) if claims else nullcontext(),
        ):
            if self._record.is_in_place:
                run_dir.check_same_run(self._folder, self._record.changes)
            if self._has_finished():
                self._say_finished()
            else:
                self._train()
                self._trained = True

    def outcome(self) -> tuple[Path, Path | None, dict[str, float]]:
        """After `run`: the folder, the checkpoint, and each metric's last value."""
        if self._trained or self.stored is None:
            folder = self._record.folder.resolve()
            last = folder / CHECKPOINT
            metrics = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
            return folder, last if last.exists() else None, metrics
        last = self.stored.path.resolve()
        if "model.backbone" in self.request.objects:  # its owner expects it trained
            Encoder.load(last, self.request.objects["model.backbone"]).model.train()
        logged = read_metrics([(str(last.parent), self.stored.step + 1)])
        return last.parent, last, {name: values[-1] for name, (_, values) in logged.items()}

    def _has_finished(self) -> bool:
        if self.stored is None:
            return False
        reached = self.stored.has_reached(self.trainer.max_steps, self.trainer.max_epochs)
        if not self._record.is_in_place:
            return reached
        return run_dir.has_finished(self._folder, None if reached else self.settings)

    def _say_finished(self) -> None:
        if self.stored and self.datamodule.has_other_images(self.model.known_classes):
            raise BadValue(
                f"the run in {self.stored.path.parent} has finished, on other images than those of "
                f"{self.datamodule.name}. Give a new run a run_dir of its own, or raise "
                "trainer.max_epochs or max_steps to train this one on"
            )
        if self.stored and self.trainer.is_global_zero:
            print(
                f"The run in {self.stored.path.parent} has already finished, at step "
                f"{self.stored.step:,}. To train on, raise trainer.max_epochs or max_steps."
            )
            if changes := self._record.changes:
                print(f"These changed settings had no effect: {', '.join(changes)}")

    def _train(self) -> None:
        trainer, strategy = self.trainer, self.trainer.strategy
        if not (strategy.launcher and strategy.launcher.is_interactive_compatible):
            check_usable(strategy.root_device)  # not before a fork, which CUDA would not survive
        if trainer.world_size == 1:  # the other ranks of an earlier run may have left
            skip_prepare_data(self.datamodule)  # `setup` downloads as well
        # Also for `validate`: under ddp_spawn, this process's model never gets the probe.
        start: dict[str, Any] = {
            "ckpt_path": self.stored and self.stored.path,
            "weights_only": True,
        }
        with among(trainer.world_size):
            trainer.fit(self.model, self.datamodule, **start)
            if self.stored and not self.config.trainer.fast_dev_run:
                finished = strategy.broadcast(run_dir.has_finished(self._folder))
                if not finished:  # it had been stopped between its last step and its report
                    trainer.validate(self.model, self.datamodule, verbose=False, **start)
                strategy.barrier()
