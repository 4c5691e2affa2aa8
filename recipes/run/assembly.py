"""`layerwise fit`: a LightningCLI for the recipes."""

import json
import signal
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment

from recipes.data import ImageData
from recipes.distributed import SyncNorms
from recipes.encoder import Encoder
from recipes.limits import MAX_PROCESSES, within
from recipes.methods import Method
from recipes.methods.opening import backbone_settings
from recipes.run import run_dir, supervision
from recipes.run.allocator import keep_freed_memory
from recipes.run.arguments import prepare
from recipes.run.hardware import check_usable
from recipes.run.metrics_file import MetricsFile
from recipes.run.monitors import (
    FinalValidation,
    RecipeCollapseMonitor,
    RecipeKNN,
    ShortProgressBar,
    Throughput,
)
from recipes.run.parsing import Builder, Parser, explained, print_all_options
from recipes.run.record import RunRecord
from recipes.run.report import read_metrics
from recipes.run.rescue import Rescue
from recipes.run.sections import split
from recipes.run.stored_run import StoredRun
from toolkit.callbacks import NonFiniteGuard, SafeCheckpoint, TrustRatioMonitor
from toolkit.errors import BadValue
from toolkit.support.lightning_internals import as_parsed_arguments

TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "sync_batchnorm": True,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "enable_model_summary": False,
}


class RecipeCLI(LightningCLI):
    """Builds the model, the data and the Trainer. `run` trains.

    It has no subcommand, since with one a checkpoint's settings would override the user's.
    """

    def __init__(self, arguments: Sequence[str], *sections: Mapping[str, Any]) -> None:
        """`sections` are `fit`'s: a config as a dict, if there is one, and the settings on top."""
        parts = list(map(split, sections))
        plain = [part.settings for part in parts]
        self._objects = {key: value for part in parts for key, value in part.objects.items()}
        self._words = [*arguments, *(json.dumps(settings) for settings in plain if settings)]
        self._command = prepare(arguments, plain, whole=len(sections) > 1)
        self._trained = False
        super().__init__(
            Method,
            ImageData,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": "layerwise fit", "description": "Train a recipe."},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            run=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--ckpt_path", type=str | None, help="Resume from this; the settings given now win.")
        add("--run_dir", type=str | None, help="The run's folder. The same command continues it.")
        add("--tensorboard", type=bool, default=False, help="Log to TensorBoard as well.")
        add("--pixel_baseline", type=bool, default=False, help="Also run the kNN on raw pixels.")
        parser.add_class_arguments(RecipeKNN, "knn")
        parser.add_class_arguments(TrustRatioMonitor, "trust_ratios")
        parser.add_class_arguments(NonFiniteGuard, "guard")
        parser.add_class_arguments(SafeCheckpoint, "checkpoint", skip={"folder"})
        parser.link_arguments("data.image_size", "model.init_args.image_size")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        command = self._command
        if "--help_all" in command.options:
            print_all_options(parser)
        try:
            self.config = parser.parse_args([*command.configs, *command.options])
        except BadValue as error:
            raise explained(error, self._known_settings(parser)) from error
        if (self.config.ckpt_path and not command.stored) or (
            self.config.run_dir and not command.run_dir
        ):
            raise BadValue("write --ckpt_path and --run_dir out in full")
        self.config.run_dir = None  # a config.yaml that named it could start no other run
        root = Path(self.config.trainer.default_root_dir or ".").expanduser()
        fixed = command.run_dir or run_dir.job_folder(root, command.name, self._words)
        self._folder, self._stored = fixed or run_dir.new_folder(root, command.name), command.stored
        self._fixed = fixed is not None
        self._in_place = self._fixed and (last := self._folder / run_dir.CHECKPOINT).exists()
        if self._in_place and not command.run_dir:
            self._stored = StoredRun.read(last)
        if self._stored and self._stored.settings and self.config.seed_everything is True:
            self.config.seed_everything = self._stored.settings["seed_everything"]

    def _known_settings(self, parser: LightningArgumentParser) -> dict[str, Any]:
        for configs in (self._command.configs, prepare(["--config=quickstart"]).configs):
            with suppress(BadValue):
                return yaml.safe_load(parser.dump(parser.parse_args(configs), skip_none=False))
        return {}

    def before_instantiate_classes(self) -> None:
        model = self.config.model.init_args
        _name_own_backbone(model)
        self._settings = self.parser.dump(self.config, skip_none=False)
        if self._stored and model.get("pretrained"):  # they may be gone, and are not needed
            stored = self._stored.architecture
            if stored.is_own and model.get("backbone"):
                model["pretrained"] = False
            else:
                settings = stored.as_settings()
                settings |= backbone_settings(settings, str(self._stored.path), {})
                for key, value in settings.items():
                    model[key] = value

    def instantiate_classes(self) -> None:
        builder = Builder()
        try:
            self.config_init = self.parser.instantiate(
                self.config, instantiators=[(builder, object, True)]
            )
        except Exception as error:
            failure = builder.failure or error
            raise failure from failure.__cause__
        for key, value in self._objects.items():
            if key.startswith("trainer."):
                self.config_init[key] = list(value) if isinstance(value, list | tuple) else value
        self.datamodule, self.model = self.config_init.data, self._build_model()
        self.trainer = self.instantiate_trainer()

    def _build_model(self) -> Method:
        backbone = self._objects.get("model.backbone")
        given = {} if backbone is None else {"backbone": backbone}
        with within(self._stored.budget if self._stored else None):
            model = self.config_init.model(**given)
        spec = yaml.safe_load(
            self.parser.dump(self.config, skip_link_targets=False, skip_none=False)
        )
        arguments = spec["model"].get("init_args", {}) | spec["model"].get("dict_kwargs", {})
        model.hparams.clear()
        model.hparams.update(as_parsed_arguments(spec["model"]["class_path"], arguments))
        model.run_settings = yaml.safe_load(self._settings)
        return model

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        parts, settings, folder = self.config_init, self.config_init.trainer, self._folder
        if _count(settings.devices) > MAX_PROCESSES:
            raise BadValue(f"trainer.devices is at most {MAX_PROCESSES}, got {settings.devices}")
        pixels = parts.knn if self.config.pixel_baseline else None
        self._record = RunRecord(folder, self._settings, pixels, self._stored, list(self._objects))
        callbacks: list[Callback] = [*_listed(settings.callbacks), parts.guard]
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if settings.enable_progress_bar is not False and not has_bar:
            callbacks.append(ShortProgressBar())
        if settings.limit_val_batches != 0:
            callbacks += [parts.knn, RecipeCollapseMonitor(), FinalValidation()]
        if settings.enable_checkpointing is not False and not settings.fast_dev_run:
            parts.checkpoint.folder = folder
            callbacks += [Rescue(parts.checkpoint), parts.checkpoint]
        elif self._command.run_dir:
            raise BadValue("run_dir needs checkpoints, which the trainer's settings turn off")
        callbacks.append(self._record)

        loggers: Any = False
        if settings.logger is not False:
            first_step = self._stored.step if self._stored and self._in_place else 0
            loggers = [MetricsFile(folder, first_step), *_listed(settings.logger)]
            if self.config.tensorboard:
                loggers.append(TensorBoardLogger(folder.parent, name="", version=folder.name))
            callbacks += [LearningRateMonitor("step"), parts.trust_ratios, Throughput()]
        elif self.config.tensorboard:
            raise BadValue("tensorboard is true, but trainer.logger is false")
        return super().instantiate_trainer(
            logger=loggers,
            callbacks=callbacks,
            plugins=_listed(settings.plugins) + [SyncNorms()] * settings.sync_batchnorm,
            # Under SLURM, Lightning would load any hpc_ckpt_*.ckpt that it found in a shared one.
            default_root_dir=folder,
            # A run has only a few input sizes, so cuDNN's search for each pays.
            benchmark=not settings.deterministic
            if settings.benchmark is None
            else settings.benchmark,
        )

    def run(self) -> None:
        locks = self._fixed and self.trainer.is_global_zero
        with run_dir.claimed(self._folder) if locks else nullcontext():
            if self._in_place:
                run_dir.check_same_run(self._folder, self._record.changes)
            if self._has_finished():
                self._say_finished()
            else:
                self._train()
                self._trained = True

    def outcome(self) -> tuple[Path, Path | None, dict[str, float]]:
        """After `run`: the folder, the checkpoint, and each metric's last value."""
        if self._trained or self._stored is None:
            folder = self._record.folder.resolve()
            last = folder / run_dir.CHECKPOINT
            metrics = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
            return folder, last if last.exists() else None, metrics
        last = self._stored.path.resolve()
        if "model.backbone" in self._objects:  # its owner expects it trained
            Encoder.load(last, self._objects["model.backbone"]).model.train()
        logged = read_metrics([(str(last.parent), self._stored.step + 1)])
        return last.parent, last, {name: values[-1] for name, (_, values) in logged.items()}

    def _has_finished(self) -> bool:
        if self._stored is None:
            return False
        reached = self._stored.has_reached(self.trainer.max_steps, self.trainer.max_epochs)
        if not self._in_place:
            return reached
        return run_dir.has_finished(
            self._folder, None if reached else yaml.safe_load(self._settings)
        )

    def _say_finished(self) -> None:
        if self._stored and self.trainer.is_global_zero:
            print(
                f"The run in {self._stored.path.parent} has already finished, at step "
                f"{self._stored.step:,}. To train on, raise trainer.max_epochs or max_steps."
            )
            if changes := self._record.changes:
                print(f"These changed settings had no effect: {', '.join(changes)}")

    def _train(self) -> None:
        trainer, strategy = self.trainer, self.trainer.strategy
        if not (strategy.launcher and strategy.launcher.is_interactive_compatible):
            check_usable(strategy.root_device)  # not before a fork, which CUDA would not survive
        supervision.follow(strategy.launcher, self._requeue_signal())
        keep_freed_memory()
        # Also for `validate`: under ddp_spawn, this process's model never gets the probe.
        start: dict[str, Any] = {"ckpt_path": self._stored and self._stored.path}
        start["weights_only"] = True
        with warnings.catch_warnings():
            # Images in memory need no workers, and a frozen backbone is meant to be in eval mode.
            warnings.filterwarnings("ignore", ".*does not have many workers|.*in eval mode at")
            warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch
            warnings.filterwarnings("ignore", "Using DistributedSampler")  # our data is padded
            trainer.fit(self.model, self.datamodule, **start)
            if self._stored and not self.config.trainer.fast_dev_run:
                finished = strategy.broadcast(run_dir.has_finished(self._folder))
                if not finished:  # it had been stopped between its last step and its report
                    supervision.enter("nothing to save")
                    trainer.validate(self.model, self.datamodule, verbose=False, **start)
                strategy.barrier()

    def _requeue_signal(self) -> signal.Signals | None:
        if not SLURMEnvironment.detect():
            return None
        plugins = _listed(self.config_init.trainer.plugins)
        slurm = next((p for p in plugins if isinstance(p, SLURMEnvironment)), SLURMEnvironment())
        return slurm.requeue_signal if slurm.auto_requeue else None


def _name_own_backbone(model: Namespace) -> None:
    """As a name with `backbone_args`, a checkpoint can say how to build it again."""
    spec = model.get("backbone")
    if not isinstance(spec, Namespace) or model.get("backbone_args"):
        return
    arguments = spec.get("init_args", Namespace()).as_dict() | spec.get("dict_kwargs", {})
    with suppress(TypeError):
        if "class_path" not in json.dumps(arguments):
            model["backbone"], model["backbone_args"] = spec.class_path, arguments


def _count(devices: Any) -> int:
    """The parser leaves a number on the command line as text, which Lightning converts."""
    try:
        return int(devices)
    except (TypeError, ValueError):  # "auto", or the cards' indices
        return 1


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return value if isinstance(value, list) else [value]
