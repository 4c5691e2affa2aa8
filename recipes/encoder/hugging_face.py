"""Hugging Face's vision models as backbones: a batch of images in, a row of features each out."""

import inspect
import json
from typing import Any

from torch import Tensor, nn

from recipes.support.extras import optional
from toolkit.errors import BadValue

LIBRARY = "transformers"
_DERIVED = ("stage_names", "out_features", "out_indices")


def library() -> Any:
    return optional(LIBRARY, LIBRARY, "a Hugging Face model")


def model_class(kind: str) -> Any:
    """That for a `model_type`. Those that hold other models could fetch them as they are built."""
    transformers = library()
    configs, models = transformers.CONFIG_MAPPING, transformers.MODEL_MAPPING
    config: Any = configs[kind] if kind in configs else None  # noqa: SIM401  (a lazy mapping)
    if config in models and not config.sub_configs and not kind.startswith("timm"):
        found = models[config]
        if getattr(found, "main_input_name", None) == "pixel_values":
            return found
    raise BadValue(f"Hugging Face's {kind[:80]!r} is not a plain image encoder that we can build")


def settings_of(config: Any) -> dict[str, Any]:
    """Those that shape the model. The general ones say how to load it, and may name code."""
    general = library().PretrainedConfig().to_dict()
    names = type(config)().to_dict().keys() - {*general, *_DERIVED}
    values = json.loads(config.to_json_string(use_diff=False))
    return {name: value for name, value in values.items() if name in names}


def build(kind: str, args: dict[str, Any]) -> nn.Module:
    maker = model_class(kind)
    if unknown := args.keys() - settings_of(maker.config_class()).keys():
        raise BadValue(f"Hugging Face's {kind} takes no setting {min(unknown)}")
    return as_backbone(maker(maker.config_class(**args)))


def as_backbone(model: Any) -> nn.Module:
    """In place. Hooks, unlike a wrapper, leave its class and the names of its weights."""
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None  # a layer from BERT, which pretrained ViTs lack or never trained
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0
    for name, param in model.named_parameters():
        if name.endswith("mask_token"):  # it gets no gradient, for which DDP would wait
            param.requires_grad_(False)
    if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        model.register_forward_pre_hook(_at_any_size, with_kwargs=True)
    model.register_forward_hook(_pooled)
    return model


def _at_any_size(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, kwargs | {"interpolate_pos_encoding": True}


def _pooled(model: nn.Module, _: Any, output: Any) -> Tensor:
    """The model's own pooling, or else its class token, or else the mean."""
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    states = output.last_hidden_state
    if states.ndim == 4:
        return states.mean(dim=(2, 3))
    has_token = hasattr(getattr(model, "embeddings", None), "cls_token")
    return states[:, 0] if has_token else states.mean(dim=1)
