"""`layerwise fit`: a LightningCLI for the recipes."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from recipes.allocator import keep_freed_memory
from recipes.arguments import prepare
from recipes.data import ImageData
from recipes.distributed import SyncNorms
from recipes.encoder import read_checkpoint
from recipes.methods import Method
from recipes.monitors import Collapse, FinalValidation, Neighbours, ShortProgressBar, Throughput
from recipes.run import RunFolder, new_folder_name
from toolkit.callbacks import NonFiniteGuard, SafeCheckpoint, TrustRatioMonitor

TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "sync_batchnorm": True,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "enable_model_summary": False,
}
_NOISE = (
    *("Does not validate", "Subtypes:", "Errors:", "Given value type:"),
    *("Expected a <class 'NoneType'>", "Type collections.abc.Callable[[torch.optim"),
)


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Leave out the pages of usage, and the list of types that a value was tried as."""
        lines = (line.strip(" -") for line in message.splitlines())
        raise ValueError(" ".join(line for line in lines if not line.startswith(_NOISE))) from ex


class RecipeCLI(LightningCLI):
    """Builds the model, the data and the Trainer. `run` trains.

    It has no subcommand, since with one a checkpoint's settings would override the user's.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments, self._name = prepare(arguments)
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
            run=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--ckpt_path", type=str | None, help="Resume from this; the settings given now win.")
        add("--tensorboard", type=bool, default=False, help="Log to TensorBoard as well.")
        add("--pixel_baseline", type=bool, default=False, help="Also run the kNN on raw pixels.")
        parser.add_class_arguments(Neighbours, "knn")
        parser.add_class_arguments(TrustRatioMonitor, "trust_ratios")
        parser.add_class_arguments(NonFiniteGuard, "guard")
        parser.add_class_arguments(SafeCheckpoint, "checkpoint", skip={"folder"})
        parser.link_arguments("data.image_size", "model.init_args.image_size")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self._arguments)
        if self.config.ckpt_path is not None:
            read_checkpoint(self.config.ckpt_path)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        parts, settings = self.config_init, self.config_init.trainer
        folder = Path(settings.default_root_dir or ".") / new_folder_name(self._name)
        config = self.parser.dump(self.config, skip_none=False)
        pixels = parts.knn if self.config.pixel_baseline else None
        callbacks: list[Callback] = [*_listed(settings.callbacks), parts.guard]
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if settings.enable_progress_bar is not False and not has_bar:
            callbacks.append(ShortProgressBar())
        if settings.limit_val_batches != 0:
            callbacks += [parts.knn, Collapse(), FinalValidation()]
        callbacks.append(RunFolder(folder, config, pixels))
        if settings.enable_checkpointing is not False and not settings.fast_dev_run:
            parts.checkpoint.folder = folder
            callbacks.append(parts.checkpoint)

        loggers: Any = False
        if settings.logger is not False:
            place: Any = {"save_dir": folder.parent, "name": "", "version": folder.name}
            loggers = [CSVLogger(**place), *_listed(settings.logger)]
            if self.config.tensorboard:
                loggers.append(TensorBoardLogger(**place))
            callbacks += [LearningRateMonitor("step"), parts.trust_ratios, Throughput()]
        elif self.config.tensorboard:
            raise ValueError("tensorboard is true, but trainer.logger is false")
        plugins = _listed(settings.plugins) + [SyncNorms()] * settings.sync_batchnorm
        return super().instantiate_trainer(logger=loggers, callbacks=callbacks, plugins=plugins)

    def run(self) -> None:
        keep_freed_memory()
        with warnings.catch_warnings():
            # Images in memory need no workers, and a frozen backbone is meant to be in eval mode.
            warnings.filterwarnings("ignore", ".*does not have many workers|.*in eval mode at")
            warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch
            self.trainer.fit(
                self.model, self.datamodule, ckpt_path=self.config.ckpt_path, weights_only=True
            )


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return value if isinstance(value, list) else [value]


def fit(arguments: Sequence[str]) -> None:
    lightning_log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    lightning_log.addFilter(lambda record: "Tip: " not in str(record.msg))  # advertisements
    try:
        RecipeCLI(arguments).run()
    except MisconfigurationException as error:
        raise ValueError(str(error)) from error
