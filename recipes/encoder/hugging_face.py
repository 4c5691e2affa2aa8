"""Hugging Face's vision models as backbones: a batch of images in, a row of features each out."""

import inspect
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import to_pil_image

from recipes.encoder.preprocessing import Transform
from recipes.support.extras import optional
from toolkit.errors import BadValue

LIBRARY = "transformers"
_POOLS = "add_pooling_layer"  # an argument of the model itself, and not of its config
_DERIVED = ("stage_names", "out_features", "out_indices")


def library() -> Any:
    return optional(LIBRARY, LIBRARY, "a Hugging Face model")


def model_class(kind: str) -> Any:
    """The class for a `model_type`, unless it holds other models, which it could fetch."""
    transformers = library()
    configs, models = transformers.CONFIG_MAPPING, transformers.MODEL_MAPPING
    config: Any = configs[kind] if kind in configs else None  # noqa: SIM401  (a lazy mapping)
    if config in models and not config.sub_configs and not kind.startswith("timm"):
        found = models[config]
        if getattr(found, "main_input_name", None) == "pixel_values":
            return found
    raise BadValue(f"Hugging Face's {kind[:80]!r} is not a plain image encoder that we can build")


def settings_of(config: Any) -> dict[str, Any]:
    """The settings that shape a model. The general ones are for loading, and may name code."""
    general = library().PretrainedConfig().to_dict()
    names = type(config)().to_dict().keys() - {*general, *_DERIVED}
    values = json.loads(config.to_json_string(use_diff=False))
    return {name: value for name, value in values.items() if name in names}


def processor_as_transform(processor: Any) -> Transform:
    def transform(pixels: Tensor) -> Tensor:
        image = to_pil_image(pixels) if len(pixels) in (1, 3) else pixels
        layout = {} if image is not pixels else {"input_data_format": "channels_first"}
        return processor(image, return_tensors="pt", **layout)["pixel_values"][0].float()

    return transform


def with_names_in_memory(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename published weights as transformers does when it loads them."""
    if weights.keys() == model.state_dict().keys():
        return weights
    with quiet(), torch.random.fork_rng(devices=[]):
        loaded, report = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=dict(weights),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **own_arguments(model),
        )
    wrong = [*report["unexpected_keys"], *report["mismatched_keys"]]
    if wrong or without_pooler(report["missing_keys"]):
        return weights  # which the caller will find not to fit
    return as_backbone(loaded).state_dict()


def without_pooler(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if "pooler.dense" not in key]


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' table of the weights that we leave out. Downloads keep their bars."""
    logging = library().logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


def own_arguments(backbone: Any) -> dict[str, Any]:
    """The arguments that give a bare model the pooler that its classifier has, as data2vec's."""
    option = inspect.signature(type(backbone)).parameters.get(_POOLS)
    is_added = option and not option.default and backbone.pooler is not None
    return {_POOLS: True} if is_added else {}


def split_arguments(args: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of a model's config, and the arguments of its own constructor."""
    own = {key: value for key, value in args.items() if key == _POOLS}
    return {key: value for key, value in args.items() if key not in own}, own


def build(kind: str, args: dict[str, Any]) -> nn.Module:
    maker, (args, own) = model_class(kind), split_arguments(args)
    if unknown := args.keys() - settings_of(maker.config_class()).keys():
        raise BadValue(f"Hugging Face's {kind} takes no setting {min(unknown)}")
    return as_backbone(maker(maker.config_class(**args), **own))


def as_backbone(model: Any) -> nn.Module:
    """Make a model a backbone by hooks, which leave its class and its weights' names alone."""
    if has_dense_pooler(model):
        model.pooler = None
    see_every_patch(model.config)
    for name, param in model.named_parameters():
        if name.endswith("mask_token"):  # it gets no gradient, for which DDP would wait
            param.requires_grad_(False)
    if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        model.register_forward_pre_hook(_at_any_size, with_kwargs=True)
    model.register_forward_hook(pooled)
    return model


def has_dense_pooler(model: nn.Module) -> bool:
    """Whether a model has BERT's pooling layer, which pretrained ViTs lack or never trained."""
    return hasattr(getattr(model, "pooler", None), "dense")


def see_every_patch(config: Any) -> None:
    """Turn off an MAE's masking, which would hide most patches outside training too."""
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0


def with_positions_for(model: Any, resized: nn.Module, side: int) -> dict[str, Tensor]:
    """Weights for a model that was built for `side`, by `model`'s own interpolation."""
    weights, interpolate = model.state_dict(), model.embeddings.interpolate_pos_encoding
    takes_table = "pos_embeds" in inspect.signature(interpolate).parameters  # as Hiera's does
    for key, like in resized.state_dict().items():
        if like.shape != weights[key].shape:
            tokens, table = like.reshape(1, -1, like.shape[-1]), [weights[key]] * takes_table
            weights[key] = interpolate(tokens, *table, side, side).reshape_as(like)
    return weights


def _at_any_size(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, kwargs | {"interpolate_pos_encoding": True}


def pooled(model: nn.Module, _: Any, output: Any) -> Tensor:
    """The model's own pooling, or else its class token, or else the mean."""
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    states = output.last_hidden_state
    if states.ndim == 4:
        return states.mean(dim=(2, 3))
    has_token = hasattr(getattr(model, "embeddings", None), "cls_token")
    return states[:, 0] if has_token else states.mean(dim=1)
