"""The LightningCLI behind `layerwise fit`, `validate` and `test`, and Python's `fit`."""

import json
import os
import secrets
import warnings
from argparse import SUPPRESS, ArgumentError
from collections.abc import Callable
from contextlib import ExitStack, suppress
from inspect import signature
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import TorchCheckpointIO

from recipes.config.arguments import Arguments
from recipes.config.keys import Settings, arguments_of, without
from recipes.config.messages import explained
from recipes.config.request import Request
from recipes.config.stored_run import RunState
from recipes.data import ImageData
from recipes.distributed import among
from recipes.encoder.kind import starts_as_transformer
from recipes.methods import Method
from recipes.process.failures import as_bad_setting, errors_in_one_line
from recipes.process.signals import supervised
from recipes.process.state import quiet_lightning
from recipes.run import building, run_dir
from recipes.run.callbacks.record import RunRecord
from recipes.run.fitting import Fitting
from recipes.run.trainer import requeue_signal, saves_checkpoints, trainer_settings
from recipes.support.yaml_text import HEADER
from toolkit.callbacks import KNNMonitor, NonFiniteGuard, SafeCheckpoint, TrustRatioMonitor
from toolkit.checkpoint.io import DirectCheckpointIO
from toolkit.errors import BadValue, MissingFile

_TRAINER_DEFAULTS = {"default_root_dir": "runs", "sync_batchnorm": True, "log_every_n_steps": 10}
_TRAINER_DEFAULTS |= {"num_sanity_val_steps": 0, "enable_model_summary": False}
_PARSER = {"default_env": True, "exit_on_error": False, "allow_abbrev": False}
_NO_CHECKPOINT_OPTIONS: set[Any] = {"folder", *signature(ModelCheckpoint).parameters}
_OF_A_SUBCOMMAND = ("weights_only", "verbose", "return_predictions")


class RecipeCLI(LightningCLI):
    """A LightningCLI that takes the packaged configs, keeps a run's folder and continues it.

    It has the subcommands `fit`, `validate`, `test` and `predict`. With `run=False` it only builds
    `model`, `datamodule` and `trainer`, and its method `fit` then does what the subcommand does.

    Args:
        model_class: The base class of the methods that a config may name.
        datamodule_class: The class of the data, unless a config names another.
        args: The command's words, or a config as a dict. By default those of this process.
        options: Any other arguments of LightningCLI.
    """

    def __init__(
        self,
        model_class: type[Method] = Method,
        datamodule_class: type[LightningDataModule] = ImageData,
        *,
        args: Any = None,
        **options: Any,
    ) -> None:
        options = {"seed_everything_default": 0, "save_config_callback": None} | options
        options["trainer_defaults"] = _TRAINER_DEFAULTS | (options.get("trainer_defaults") or {})
        options["parser_kwargs"] = _PARSER | (options.get("parser_kwargs") or {})
        if options.get("auto_configure_optimizers") or options.get("subclass_mode_model") is False:
            raise BadValue(
                "RecipeCLI needs subclass_mode_model=True and auto_configure_optimizers=False"
            )
        options |= {"auto_configure_optimizers": False, "subclass_mode_model": True}
        options["load_from_checkpoint_support"] = False  # `build_method` stores the arguments
        with ExitStack() as running, ExitStack() as self._starting:
            if args is None:
                running.enter_context(errors_in_one_line())
            running.enter_context(quiet_lightning())
            self._starting.enter_context(supervised())  # until the Trainer's ranks are known
            self.arguments = Arguments.of(args, self.subcommands())
            self._has_subcommands = options.get("run", True)
            self.request = Request(self.arguments, datamodule_class)
            named = None if self.request.names_data_class else datamodule_class
            super().__init__(model_class, named, **options)

    def setup_parser(self, add_subcommands: bool, main: Settings, others: Settings) -> None:
        # Each subcommand's parser takes time. Only Lightning's own sources can name the others.
        name, has_sections = self.arguments.subcommand, "default_config_files" in main
        if name in self.subcommands() and not (has_sections or "PL_CONFIG" in os.environ):
            vars(self)["subcommands"] = {name: self.subcommands()[name]}.copy
        super().setup_parser(add_subcommands, main, others)

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return super().init_parser(dump_header=[HEADER.strip("# \n")], **kwargs)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_core_arguments_to_parser(parser)
        add, add_class = parser.add_argument, parser.add_class_arguments
        if not self._has_subcommands:  # or else it comes with the Trainer's method
            add("--ckpt_path", type=str | None, help="Resume from this; the settings given win.")
        add("--run_dir", type=str | None, help="The run's folder. The same command continues it.")
        add("--tensorboard", type=bool, default=False, help="Log to TensorBoard as well.")
        add("--pixel_baseline", type=bool, default=False, help="Also run the kNN on raw pixels.")
        add("--noise_scale", type=bool, default=True, help="Measure it where a step has parts.")
        add(
            "--spike_guard",
            type=bool | dict[str, int | float],
            default=False,
            help="Skip outliers, and go back if they last: true, or the arguments of SpikeGuard.",
        )
        unused = {"bank", "queries", "features", "batch_size", "unpack"}
        add_class(KNNMonitor, "knn", skip=unused, instantiate=False)
        add_class(TrustRatioMonitor, "trust_ratios")
        add_class(NonFiniteGuard, "guard")
        add_class(SafeCheckpoint, "checkpoint", skip=_NO_CHECKPOINT_OPTIONS, instantiate=False)
        if self.request.has_image_data:
            source = "data.init_args" if self.subclass_mode_data else "data"
            parser.link_arguments(f"{source}.image_size", "model.init_args.image_size")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse a stored run's settings and the user's on top, again if that shows more to add."""
        arguments, request = self.arguments, self.request
        if arguments.wants_help:
            self._print_help()
        if self._has_subcommands and arguments.subcommand is None:
            raise BadValue(f"give a subcommand: one of {', '.join(self.subcommands())}")
        if request.depends_on_backbone:
            request.has_transformer = self._has_transformer()
        config = self._parse(request.words())
        self.folder, is_fixed = run_dir.choose(
            config.run_dir, config.trainer.default_root_dir, arguments.name, arguments.fingerprint
        )
        self._has_run_dir = config.run_dir is not None
        may_hold_a_run = is_fixed if arguments.is_for_fit else self._has_run_dir
        if request.look_for_run(self.folder if may_hold_a_run else None, config.ckpt_path):
            config = self._parse(request.words())
        edits = request.view_edits(arguments_of(config.as_dict().get("data")).get("views"))
        if edits or arguments.flags:
            config = self._parse([*request.words(), *edits, *arguments.flags])
        if config.get("weights_only") is False:
            raise BadValue("weights_only cannot be false: a run's checkpoint is only ever data")
        # Lightning would put the checkpoint's hyperparameters over the user's settings.
        config.ckpt_path = config.run_dir = None
        building.name_own_backbone(config.model.init_args)

    def _parse(self, words: list[str]) -> Namespace:
        """Parse into `self.config`, and return the subcommand's part of that."""
        try:
            self.config = self.parser.parse_args(words)
        except ArgumentError as error:
            raise explained(error, self._typical_settings) from error
        return self._section(self.config)

    def _section(self, config: Any) -> Any:
        return config[name] if (name := self.arguments.subcommand) else config

    def _dump(self, config: Namespace) -> Settings:
        """The settings as `config.yaml` has them, without those of a single subcommand."""
        whole = Namespace({name: config}) if (name := self.arguments.subcommand) else config
        text = self.parser.dump(whole, "json", skip_unset=False, skip_validation=True)
        return without(self._section(json.loads(text)), _OF_A_SUBCOMMAND)

    def _typical_settings(self) -> Settings:
        """The settings of a run with this method, from which an error suggests one."""
        with suppress(ArgumentError):
            return self._section(self.parser.parse_args(self.request.typical_words())).as_dict()
        return {}

    def _has_transformer(self) -> bool:
        model = self._parse(self.request.words(for_backbone=True)).model.init_args.clone()
        building.name_own_backbone(model)
        arguments = model.as_dict() | self.arguments.objects_in("model")
        try:
            return starts_as_transformer(arguments)
        except MissingFile as error:
            if not self.arguments.prints_config:  # which may come before the model is made
                raise
            warnings.warn(f"{error}. A transformer would get other settings", stacklevel=1)
            return False

    def _print_help(self) -> None:
        words = [word.replace("--help_all", "--help") for word in self.arguments.flags]
        if "--help_all" in self.arguments.flags:  # Lightning's help lacks the method's options
            shared = ArgumentParser(usage=SUPPRESS, description="", add_help=False)
            shared.add_class_arguments(Method, "model")
            print(shared.format_help(), "For a method's further options, see --model.help NAME\n")
        self._parse([*filter(None, [self.arguments.subcommand]), *words])

    def instantiate_classes(self) -> None:
        """Build the data, the Trainer and then the method, which may take long."""
        arguments, stored = self.arguments, self.request.stored
        self.settings = self._dump(self._section(self.config))
        self.config_init = building.instantiate(
            self.parser, self.config, arguments.objects_in("data")
        )
        parts = self._section(self.config_init)
        self._data = building.data_arguments(arguments.objects.get("data", parts.get("data")))
        self.datamodule = data = self._data.get("datamodule")
        checkpoint = self.request.take_checkpoint()
        if isinstance(data, ImageData) and checkpoint and type(data).__qualname__ in checkpoint:
            data.keep_split(checkpoint[type(data).__qualname__])  # before anything is set up
        for key, value in arguments.objects_in("trainer").items():
            parts.trainer[key] = value
        self._record = self._new_record(parts) if arguments.is_for_fit else None
        self._requeue_signal = requeue_signal(parts.trainer)
        settings = trainer_settings(parts, stored, self._record)
        with as_bad_setting(Trainer):
            self.trainer = self.instantiate_trainer(**settings)
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = DirectCheckpointIO(checkpoint)
        if isinstance(data, ImageData) and data.options.image_size:  # at which the model is tried
            data.check_batch_limit(
                self.trainer, data.options.image_size, data.options.channels or 3
            )
        spec, objects = self.settings["model"], arguments.objects_in("model")
        self.model = building.build_method(parts.model, spec, objects, stored, arguments.is_for_fit)
        self.model.run_settings = self.settings
        self._starting.close()

    def _new_record(self, parts: Namespace) -> RunRecord:
        if self._has_run_dir and not saves_checkpoints(parts.trainer):
            raise BadValue("run_dir needs checkpoints, which the trainer's settings turn off")
        arguments, stored = self.arguments, self.request.stored
        run_id = stored.state.id if stored else secrets.token_hex(8)
        state = RunState("", arguments.packaged_configs, list(arguments.objects), run_id)
        return RunRecord(self.folder, state, self.settings, stored, parts.pixel_baseline)

    # The subcommands. Lightning gives them the model and the data, which they have already.

    def fit(self, **_: Any) -> None:
        """Start the run, continue it, or say that it has finished."""
        assert self._record is not None
        data = self._data if self.datamodule is None else {"datamodule": self.datamodule}
        self.fitting = Fitting(self.trainer, self.model, data, self._record, self.request.stamp)
        with supervised(self.trainer.strategy.launcher, self._requeue_signal):
            self.fitting.run()

    def validate(self, **options: Any) -> Any:
        return self._evaluate(self.trainer.validate, options)

    def test(self, **options: Any) -> Any:
        return self._evaluate(self.trainer.test, options)

    def predict(self, **options: Any) -> Any:
        return self._evaluate(self.trainer.predict, options)

    def _evaluate(self, loop: Callable[..., Any], options: dict[str, Any]) -> Any:
        stored, given = self.request.stored, {"model": self.model, "datamodule": self.datamodule}
        given |= {"ckpt_path": stored and stored.path, "weights_only": True}
        with supervised(self.trainer.strategy.launcher, None), among(self.trainer.world_size):
            return loop(**options | given)
