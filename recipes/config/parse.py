"""Parse the merged settings with jsonargparse, with messages of one line, and build them."""

import argparse
import inspect
import json
import pkgutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NoReturn

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Trainer
from torch.optim import lr_scheduler

import toolkit
from recipes import methods
from recipes.config.merge import CLASS_SETTINGS, INHERITED, PLAIN_DICTS, Settings, Whole, merge
from recipes.config.messages import explained
from recipes.data import ImageData
from recipes.process.failures import as_bad_setting
from recipes.support.catalogue import find_config
from recipes.support.yaml_text import read_config
from toolkit import optim
from toolkit.callbacks import KNNMonitor, NonFiniteGuard, SafeCheckpoint, TrustRatioMonitor
from toolkit.errors import BadValue

RUNS = "runs"
_TRAINER_DEFAULTS = {
    "default_root_dir": RUNS,
    "sync_batchnorm": True,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "enable_model_summary": False,
}
# torch and timm have optimizers with the same names as ours. Ours win, then torch's.
_SHORT_NAMES = {
    name: f"{module.__name__}.{name}"
    for module in (methods, toolkit, lr_scheduler, torch.optim, optim)
    for name in module.__all__
}
_NOISE = (
    *("Does not validate", "Subtypes:", "Errors:", "Given value"),
    *("Expected a <class 'NoneType'>", "Type collections.abc.Callable[[torch.optim"),
)


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Leave out the pages of usage, and the list of types that a value was tried as."""
        lines = (line.strip(" -") for line in message.splitlines())
        raise BadValue(" ".join(line for line in lines if not line.startswith(_NOISE))) from ex


@cache
def parser() -> ArgumentParser:
    whole = _Parser(prog="layerwise fit", description="Train a recipe.")
    add, add_class = whole.add_argument, whole.add_class_arguments
    add("--seed_everything", type=bool | int, default=0, help="False leaves torch's seed alone.")
    add_class(Trainer, "trainer", default=_TRAINER_DEFAULTS, instantiate=False, fail_untyped=False)
    whole.add_subclass_arguments(
        methods.Method, "model", required=True, skip={"image_size"}, fail_untyped=False
    )
    add_class(ImageData, "data")
    add("--ckpt_path", type=str | None, help="Resume from this; the settings given now win.")
    add("--run_dir", type=str | None, help="The run's folder. The same command continues it.")
    add("--tensorboard", type=bool, default=False, help="Log to TensorBoard as well.")
    add("--pixel_baseline", type=bool, default=False, help="Also run the kNN on raw pixels.")
    add("--noise_scale", type=bool, default=True, help="Measure it where a step has parts.")
    unused = {"bank", "queries", "features", "batch_size", "unpack"}
    add_class(KNNMonitor, "knn", skip=unused, instantiate=False)
    add_class(TrustRatioMonitor, "trust_ratios")
    add_class(NonFiniteGuard, "guard")
    add_class(SafeCheckpoint, "checkpoint", skip={"folder"})
    return whole


def print_help(words: Sequence[str]) -> NoReturn:
    if words[0] != "--help_all":
        parser().parse_args(words)  # which prints those of one class, and exits
    # The parser's own help lacks the model's options, as they depend on its class.
    shared = _Parser(prog="layerwise fit", usage=argparse.SUPPRESS, description="", add_help=False)
    shared.add_argument("--config", help="A YAML file, or a name from `layerwise configs`.")
    shared.add_argument("--print_config", action="store_true", help="Show every setting, and stop.")
    shared.add_class_arguments(methods.Method, "model", skip={"image_size"})
    print(parser().format_help(), shared.format_help(), sep="\n")
    print("For a method's further options, see --model.help NAME")
    raise SystemExit(0)


def parse(settings: Settings) -> Namespace:
    if not isinstance(settings.get("model"), dict) or "class_path" not in settings["model"]:
        raise BadValue("there is no model: give --config, with a name from `layerwise configs`")
    try:
        config = parser().parse_object(_nested(settings))
    except BadValue as error:
        raise explained(error, partial(_known_options, settings["model"])) from error
    _name_own_backbone(config.model.init_args)
    return config


def find_class(name: str) -> Any:
    """This imports it. None if there is none, which the parser will report."""
    with suppress(ImportError, AttributeError, ValueError):
        return pkgutil.resolve_name(_SHORT_NAMES.get(name, name))
    return None


def takes_argument(kind: Any, name: str) -> bool:
    if not isinstance(kind, type):
        return False
    for base in kind.__mro__[:-1]:
        if "__init__" in vars(base):
            taken = inspect.signature(vars(base)["__init__"]).parameters
            if name in taken or not any(one.kind is one.VAR_KEYWORD for one in taken.values()):
                return name in taken
    return False


def _nested(value: Any, key: str = "") -> Any:
    """From the flat form to jsonargparse's."""
    if isinstance(value, list):
        return [_nested(item) for item in value]
    if not isinstance(value, dict) or key in PLAIN_DICTS:
        return value
    arguments = {name: _nested(item, name) for name, item in value.items()}
    if (name := arguments.pop("class_path", None)) is None:
        return arguments
    if key == "optimizer" and name.endswith("LARSWrapper"):
        raise BadValue(
            "LARSWrapper goes around an optimizer: give it as model.optimization.wrapper, and the "
            "inner one as model.optimization.optimizer"
        )
    for inherited in arguments.pop(INHERITED, ()):
        if not takes_argument(find_class(name), inherited):
            arguments.pop(inherited, None)
    name = _SHORT_NAMES.get(name, name) if key in CLASS_SETTINGS else name
    more = {"dict_kwargs": arguments.pop("dict_kwargs")} if "dict_kwargs" in arguments else {}
    # Alone, the name may also be a function's.
    return {"class_path": name, "init_args": arguments, **more} if arguments or more else name


def _name_own_backbone(model: Namespace) -> None:
    """As a name with `backbone_args`, a checkpoint can say how to build it again."""
    spec = model.get("backbone")
    if isinstance(spec, Namespace) and not model.get("backbone_args"):
        arguments = spec.get("init_args", Namespace()).as_dict() | spec.get("dict_kwargs", {})
        with suppress(TypeError):
            if "class_path" not in json.dumps(arguments):
                model["backbone"], model["backbone_args"] = spec.class_path, arguments


def _known_options(model: Settings) -> Settings:
    """All settings of a typical run with this model's class, to make suggestions from."""
    typical = merge({}, read_config(find_config("quickstart")))
    with suppress(BadValue):
        typical = merge(typical, {"model": model["class_path"]})
        return parser().parse_object(_nested(typical)).as_dict()
    return {}


class _Builder:
    """A class, as the optimizer's factory keeps it, and ddp_spawn pickles that."""

    failure: Exception | None = None  # the parser would bury it in an error of its own

    def __call__(self, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kind, type) and issubclass(kind, methods.Method | ImageData):
            return partial(kind, *args, **kwargs)
        try:
            with as_bad_setting(kind):
                return kind(*args, **kwargs)
        except Exception as error:
            self.failure = self.failure or error
            raise


def instantiate(config: Namespace) -> Namespace:
    """`model` and `data` come back as functions that build them, and may take objects too."""
    build = _Builder()
    try:
        return parser().instantiate(config, instantiators=[(build, object, True)])
    except Exception as error:
        failure = build.failure or error
        raise failure from failure.__cause__


def model_arguments(settings: Settings) -> dict[str, Any]:
    """Parsed and built, but for the optimization, which may depend on them."""
    model = merge(settings, {"model": {"optimization": Whole(optimizer="SGD")}})["model"]
    return instantiate(parse({"model": model, "data": {"root": "."}})).model.keywords
