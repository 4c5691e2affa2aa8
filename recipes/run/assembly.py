"""`layerwise fit`: a LightningCLI for the recipes."""

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from recipes.data import ImageData
from recipes.distributed import among
from recipes.encoder import Encoder
from recipes.limits import within
from recipes.methods import Method
from recipes.run import building, run_dir, supervision, trainer_parts
from recipes.run.allocator import keep_freed_memory
from recipes.run.arguments import prepare
from recipes.run.hardware import check_usable
from recipes.run.monitors import RecipeKNN
from recipes.run.parsing import Parser, parse
from recipes.run.record import RunRecord
from recipes.run.report import read_metrics
from recipes.run.sections import split
from recipes.run.stored_run import StoredRun
from toolkit.callbacks import NonFiniteGuard, SafeCheckpoint, TrustRatioMonitor
from toolkit.errors import BadValue
from toolkit.support.lightning_internals import skip_prepare_data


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
            trainer_defaults=trainer_parts.DEFAULTS,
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
        add("--noise_scale", type=bool, default=True, help="Measure it where a step has parts.")
        parser.add_class_arguments(RecipeKNN, "knn")
        parser.add_class_arguments(TrustRatioMonitor, "trust_ratios")
        parser.add_class_arguments(NonFiniteGuard, "guard")
        parser.add_class_arguments(SafeCheckpoint, "checkpoint", skip={"folder"})
        parser.link_arguments("data.image_size", "model.init_args.image_size")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        command = self._command
        self.config = parse(parser, command)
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

    def before_instantiate_classes(self) -> None:
        model = self.config.model.init_args
        building.name_own_backbone(model)
        self._settings = self.parser.dump(self.config, skip_none=False)
        if self._stored and model.get("pretrained"):
            building.take_stored_backbone(model, self._stored)

    def instantiate_classes(self) -> None:
        parts = self.config_init = building.instantiate(self.parser, self.config, self._objects)
        for key, value in self._objects.items():
            if key.startswith("trainer."):
                parts[key] = list(value) if isinstance(value, tuple) else value
        backbone = self._objects.get("model.backbone")
        with within(self._stored.budget if self._stored else None):
            self.model = parts.model() if backbone is None else parts.model(backbone=backbone)
        building.note_settings(self.model, self.parser, self.config)
        self.datamodule, self.trainer = parts.data, self.instantiate_trainer()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        parts, stored = self.config_init, self._stored
        if self._command.run_dir and not trainer_parts.saves_checkpoints(parts.trainer):
            raise BadValue("run_dir needs checkpoints, which the trainer's settings turn off")
        pixels = parts.knn if parts.pixel_baseline else None
        self._record = RunRecord(self._folder, self._settings, pixels, stored, list(self._objects))
        first_step = stored.step if stored and self._in_place else 0
        arguments = trainer_parts.trainer_arguments(parts, self._record, first_step)
        return super().instantiate_trainer(**arguments)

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

    def _tell_the_data(self) -> None:
        """Or it would be loaded as for a new run first."""
        if self._stored:
            self.datamodule.go_on_from(self._stored.inputs, self._stored.data_state)

    def _train(self) -> None:
        trainer, strategy = self.trainer, self.trainer.strategy
        if not (strategy.launcher and strategy.launcher.is_interactive_compatible):
            check_usable(strategy.root_device)  # not before a fork, which CUDA would not survive
        supervision.follow(
            strategy.launcher, trainer_parts.requeue_signal(self.config_init.trainer)
        )
        keep_freed_memory()
        if trainer.world_size == 1:  # the other ranks of an earlier run may have left
            skip_prepare_data(self.datamodule)  # `setup` downloads as well
        # Also for `validate`: under ddp_spawn, this process's model never gets the probe.
        start: dict[str, Any] = {"ckpt_path": self._stored and self._stored.path}
        start["weights_only"] = True
        with warnings.catch_warnings(), among(trainer.world_size):
            # Images in memory need no workers, and a frozen backbone is meant to be in eval mode.
            warnings.filterwarnings("ignore", ".*does not have many workers|.*in eval mode at")
            warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch
            warnings.filterwarnings("ignore", "Using DistributedSampler")  # our data is padded
            self._tell_the_data()
            trainer.fit(self.model, self.datamodule, **start)
            if self._stored and not self.config.trainer.fast_dev_run:
                finished = strategy.broadcast(run_dir.has_finished(self._folder))
                if not finished:  # it had been stopped between its last step and its report
                    supervision.enter("nothing to save")
                    self._tell_the_data()
                    trainer.validate(self.model, self.datamodule, verbose=False, **start)
                strategy.barrier()
