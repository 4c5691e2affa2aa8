"""Limit what a method's stored settings may build."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from recipes.encoder.backbones import DEFAULT_BACKBONE, READY_BUILT
from recipes.encoder.budget import ModelBudget, limit_model_size
from recipes.encoder.stock import find_stock
from recipes.encoder.stored import allowed_arguments, check_may_build, reading
from recipes.support.secrets import without_secrets
from toolkit import Optimization
from toolkit.checkpoint.allowlist import Allowed, check_allowed
from toolkit.checkpoint.serialization import ADVICE, ALLOWLIST, to_plain
from toolkit.errors import BadValue, Refusal
from toolkit.support import lightning_arguments

BACKBONE_SETTINGS = ("backbone", "backbone_args", "pretrained")


def teacher_paths(settings: Mapping[str, Any]) -> list[str]:
    """The keys of Distillation's settings that name files. It opens a teacher as data."""
    texts = [key for key in ("teacher", "teacher_cache") if isinstance(settings.get(key), str)]
    return texts if settings.keys() & {"teacher_cache", "teacher_size"} else []


def backbone_settings(
    stored: Mapping[str, Any], name: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The backbone's settings in a form that reads no file, as the checkpoint has the weights."""
    backbone = given.get("backbone", stored.get("backbone")) or DEFAULT_BACKBONE
    if isinstance(backbone, nn.Module):
        safe = READY_BUILT
    else:
        if not isinstance(backbone, str):
            raise BadValue(
                f"the backbone in {name} is no name: give the run's config with --config"
            )
        if "backbone" not in given and not find_stock(backbone):
            check_may_build(backbone, name)
        args = None if "backbone_args" in given else stored.get("backbone_args")
        safe = {"backbone_args": args and allowed_arguments(backbone, args, name)}
    return {key: value for key, value in (safe | {"pretrained": False}).items() if key in stored}


def settings_for_loggers(method: Any) -> dict[str, Any]:
    """The run's settings, or under the user's own Trainer the method's and some of the data's."""
    if method.run_settings:
        return without_secrets(method.run_settings)
    settings = lightning_arguments.without_parser_marks(dict(method.hparams))
    if isinstance(settings.get("optimization"), Optimization):
        settings["optimization"] = to_plain(settings["optimization"])
    data = {"image_size": method.image_size, "batch_size": method.data.batch_size}
    data |= {"eval_crop": method.eval_crop, "root": method.data.name}
    return without_secrets({"model": settings, "data": data})


def load_untrusted(
    kind: type,
    checkpoint: dict[str, Any],
    name: str,
    load: Callable[..., Any],
    given: dict[str, Any],
) -> Any:
    with reading(name):
        stored = lightning_arguments.stored_arguments(checkpoint)
        safe = backbone_settings(stored, name, given)
        given = {key: value for key, value in safe.items() if value != stored[key]} | given
        if lightning_arguments.goes_through_a_parser(stored):
            settings = lightning_arguments.without_parser_marks(stored)
            safe_keys = (*given, *BACKBONE_SETTINGS, *teacher_paths(settings))
            others = {key: value for key, value in settings.items() if key not in safe_keys}
            class_path = lightning_arguments.stored_class_path(stored, kind)
            spec = {"model": {"class_path": class_path, "init_args": others}}
            check_allowed(spec, ALLOWLIST | {"model": Allowed((kind,))}, name, ADVICE)
    try:
        with limit_model_size(ModelBudget.of_weights(checkpoint["state_dict"], name)):
            return load(**given)
    except ValueError as error:
        if isinstance(error.__cause__, Refusal):  # which Lightning's parser has buried in a dump
            raise error.__cause__ from None
        raise
