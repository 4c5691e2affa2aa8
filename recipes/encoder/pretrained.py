"""Weights that timm, torchvision and Hugging Face publish, each with its own preprocessing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import timm
import torch
import torchvision
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from recipes.encoder import hugging_face
from recipes.encoder.backbones import Architecture, find_stock, remove_classifier
from recipes.encoder.budget import within
from recipes.encoder.classifier import Classifier
from recipes.encoder.preprocessing import Preprocessing, Transform, as_read, measure
from recipes.encoder.stored import StoredEncoder, allowed_arguments
from recipes.support.inputs import USUAL_SIDE, Inputs, Resizing
from recipes.support.limits import MAX_SIDE, check_sizes
from toolkit.errors import BadValue, FileProblem, Refusal


def usual_preprocessing(architecture: Architecture, model: nn.Module) -> Preprocessing:
    """That which goes with a model's pretrained weights."""
    plain = Inputs.for_channels(architecture.channels)
    if architecture.library == "torchvision":
        preset = _torchvisions_weights(architecture.name).transforms()
        size, resizing = preset.crop_size[0], Resizing(preset.interpolation.value)
        return Preprocessing(size, size / preset.resize_size[0], replace(plain, resizing=resizing))
    config = getattr(model, "pretrained_cfg", None)
    if not config:
        return Preprocessing(USUAL_SIDE, 0.875, plain)
    if len(config["mean"]) == plain.channels:
        plain = replace(plain, mean=tuple(config["mean"]), std=tuple(config["std"]))
    interpolation = "bilinear" if config.get("interpolation") == "bilinear" else "bicubic"
    mode = config.get("crop_mode")
    inputs = replace(plain, resizing=Resizing(interpolation, squash=mode == "squash"))
    inputs = inputs.with_crop_mode(mode if mode == "border" else None)
    return Preprocessing(
        config["input_size"][-1], min(config.get("crop_pct") or 0.875, 1.0), inputs
    )


def checked_preprocessing(architecture: Architecture, model: Any, name: str) -> Preprocessing:
    """The usual one, once it has given the same as timm's or torchvision's own transform."""
    ours = usual_preprocessing(architecture, model)
    if architecture.library == "torchvision":
        preset = _torchvisions_weights(architecture.name).transforms()
        ours.check(lambda pixels: preset(as_read(pixels)), name)
    elif len(model.pretrained_cfg["mean"]) in (1, architecture.channels):  # or timm has none
        ours.check(timms_transform(model), name)
    return ours


def timms_transform(model: nn.Module) -> Transform:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda pixels: transform(as_read(pixels))


def _torchvisions_weights(model_name: str) -> Any:
    return torchvision.models.get_model_weights(model_name)["DEFAULT"]


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    except Refusal:
        raise
    except OSError as error:
        raise FileProblem(f"cannot get the weights of {name}: {error}") from error
    except Exception as error:  # the libraries have no one kind for a model that they cannot open
        raise BadValue(f"cannot open {name}: {str(error)[:500]}") from error


def _sample(size: int, inputs: Inputs) -> Tensor:
    return torch.randn(1, inputs.channels, size, size)


def from_torchvision(model_name: str, name: str) -> StoredEncoder:
    with _fetching(name):
        model = torchvision.models.get_model(model_name, weights="DEFAULT")
        size, crop, inputs = checked_preprocessing(
            Architecture("torchvision", model_name), model, name
        )
        head = remove_classifier(model)
        classes = _torchvisions_weights(model_name).meta["categories"]
        classifier = Classifier(list(classes), head.weight.detach(), head.bias.detach())
    architecture = Architecture.from_settings(f"torchvision/{model_name}", size, False, None, None)
    return StoredEncoder(name, architecture, size, crop, model.state_dict(), inputs, classifier)


def from_timm(source: str, model_name: str, args: Any, name: str) -> StoredEncoder:
    """`source` is for `timm.create_model`, and builds `model_name` with `args`."""
    with _fetching(name):
        architecture = _timms_architecture(model_name, args, name)
        with within():
            model = timm.create_model(source, pretrained=True)
        return _of_timms_model(
            model, architecture, _timms_classes(model, source == model_name), name
        )


def from_timm_in_transformers(model_name: str, args: Any, name: str) -> StoredEncoder:
    """As transformers' Trainer leaves one of timm's models."""
    transformers = hugging_face.library()
    with _fetching(name), hugging_face.quiet():
        architecture = _timms_architecture(model_name, args, name)
        config = transformers.TimmWrapperConfig.from_pretrained(name)
        classes = _labels(config) if _classifies(config) else []
        maker = transformers.TimmWrapperModel
        if classes:
            maker = transformers.TimmWrapperForImageClassification
        model = _loaded(maker, config, name).timm_model
        model.pretrained_cfg = config.pretrained_cfg
        return _of_timms_model(model, architecture, classes, name, config.problem_type)


def _timms_architecture(model_name: str, args: Any, name: str) -> Architecture:
    if find_stock(backbone := f"timm/{model_name}") != ("timm", model_name):
        raise BadValue(f"{name} names the model {model_name[:80]!r}, which this timm lacks")
    allowed = allowed_arguments(backbone, args, name)
    if allowed != args:  # timm reads them again itself
        raise BadValue(f"the model_args of {name} name other weights, which they may not")
    allowed.pop("num_classes", None)
    return Architecture("timm", model_name, allowed)


def _of_timms_model(
    model: Any, given: Architecture, classes: list[str], name: str, problem_type: str | None = None
) -> StoredEncoder:
    size, crop, inputs = checked_preprocessing(given, model.eval(), name)
    args = ({"img_size": size} if model.pretrained_cfg.get("fixed_input_size") else {}) | given.args
    image, head = _sample(size, inputs), model.get_classifier()
    logits = model(image)
    model.reset_classifier(0)
    classifier = Classifier.of_layer(head, classes, model(image), logits, problem_type)
    architecture = Architecture.from_settings(f"timm/{given.name}", size, False, None, args)
    return StoredEncoder(name, architecture, size, crop, model.state_dict(), inputs, classifier)


def _timms_classes(model: Any, is_stock: bool) -> list[str]:
    if names := model.pretrained_cfg.get("label_names"):
        return list(map(str, names.values() if isinstance(names, Mapping) else names))
    numbers = range(model.num_classes)
    subset = infer_imagenet_subset(model) if is_stock else None
    return list(map(ImageNetInfo(subset).index_to_description if subset else str, numbers))


def from_transformers(name: str) -> StoredEncoder:
    """From a folder or the Hub. Code that a model brings along is never run."""
    transformers = hugging_face.library()
    with _fetching(name), hugging_face.quiet():
        whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        given = getattr(whole, "vision_config", whole)  # CLIP and its like
        kind = given.model_type
        maker = base = hugging_face.model_class(kind)
        args = hugging_face.settings_of(given)
        architecture = Architecture(hugging_face.LIBRARY, kind, allowed_arguments(kind, args, name))
        size, crop, inputs = _as_its_processor(name, architecture.channels)

        config = base.config_class(**args)  # afresh, without what could name code
        if _classifies(whole) and given is whole:
            config.id2label = whole.id2label
            maker = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
            maker = maker[0] if isinstance(maker, tuple) else maker
        model = _loaded(maker, config, name)
        backbone = next(part for part in model.modules() if isinstance(part, base))
        image, classifier = _sample(size, inputs), None
        logits = None if backbone is model else model(image).logits
        hugging_face.as_backbone(backbone)
        if logits is not None:
            *_, head = model.modules()
            found = head, _labels(config), backbone(image), logits
            classifier = Classifier.of_layer(*found, whole.problem_type)
    return StoredEncoder(name, architecture, size, crop, backbone.state_dict(), inputs, classifier)


def _as_its_processor(name: str, channels: int) -> Preprocessing:
    maker = hugging_face.library().AutoImageProcessor
    processor = maker.from_pretrained(name, trust_remote_code=False)
    for setting in ("size", "crop_size", "pad_size"):
        sides = filter(None, dict(processor.to_dict().get(setting) or {}).values())
        check_sizes(MAX_SIDE, **{f"the image processor's {setting}": max(sides, default=1)})
    return measure(hugging_face.processor_as_transform(processor), channels, name)


def _classifies(config: Any) -> bool:
    return any(name.endswith("ForImageClassification") for name in config.architectures or ())


def _labels(config: Any) -> list[str]:
    return [str(config.id2label[number]) for number in range(config.num_labels)]


def _loaded(maker: Any, config: Any, name: str) -> Any:
    with torch.device("meta"), within():  # transformers would make up the weights that it lacks
        maker(config)
    model, report = maker.from_pretrained(
        name, config=config, dtype=torch.float32, output_loading_info=True
    )
    if lacking := hugging_face.without_pooler(report["missing_keys"]):
        raise BadValue(f"{name} lacks the weights {min(lacking)}, and {len(lacking) - 1} more")
    return model
