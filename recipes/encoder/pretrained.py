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
from recipes.encoder.backbones import Architecture, remove_classifier
from recipes.encoder.classifier import Classifier
from recipes.encoder.stored import StoredEncoder, allowed_arguments
from recipes.support.inputs import USUAL_SIDE, Inputs, Resizing
from toolkit.errors import BadValue, FileProblem, Refusal

_PIL_BILINEAR = 2


def usual_preprocessing(architecture: Architecture, model: nn.Module) -> tuple[int, float, Inputs]:
    """The size, the central fraction and the inputs that go with a model's pretrained weights."""
    plain = Inputs.for_channels(architecture.channels)
    if architecture.library == "torchvision":
        preset = torchvision.models.get_model_weights(architecture.name)["DEFAULT"].transforms()
        size, resizing = preset.crop_size[0], Resizing(preset.interpolation.value)
        return size, size / preset.resize_size[0], replace(plain, resizing=resizing)
    config = getattr(model, "pretrained_cfg", None)
    if not config:
        return USUAL_SIDE, 0.875, plain
    if len(config["mean"]) == plain.channels:
        plain = replace(plain, mean=tuple(config["mean"]), std=tuple(config["std"]))
    interpolation = "bilinear" if config.get("interpolation") == "bilinear" else "bicubic"
    resizing = Resizing(interpolation, squash=config.get("crop_mode") == "squash")
    crop = min(config.get("crop_pct") or 0.875, 1.0)
    return config["input_size"][-1], crop, replace(plain, resizing=resizing)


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
        raise BadValue(f"cannot open {name}: {error}") from error


def _sample(size: int, inputs: Inputs) -> Tensor:
    return torch.randn(1, inputs.channels, size, size)


def from_torchvision(model_name: str, name: str) -> StoredEncoder:
    with _fetching(name):
        model = torchvision.models.get_model(model_name, weights="DEFAULT")
        size, crop, inputs = usual_preprocessing(Architecture("torchvision", model_name), model)
        head = remove_classifier(model)
        classes = torchvision.models.get_model_weights(model_name)["DEFAULT"].meta["categories"]
        classifier = Classifier(list(classes), head.weight.detach(), head.bias.detach())
    architecture = Architecture.from_settings(f"torchvision/{model_name}", size, False, None, None)
    return StoredEncoder(name, architecture, size, crop, model.state_dict(), inputs, classifier)


def from_timm(source: str, model_name: str, args: Any, name: str) -> StoredEncoder:
    """`source` is for `timm.create_model`, and builds `model_name` with `args`."""
    with _fetching(name):
        allowed = allowed_arguments(backbone := f"timm/{model_name}", args, name)
        if allowed != args:  # timm reads them again itself
            raise BadValue(f"the model_args of {name} name other weights, which they may not")
        allowed.pop("num_classes", None)
        model: Any = timm.create_model(source, pretrained=True).eval()
        size, crop, inputs = usual_preprocessing(Architecture("timm", model_name, allowed), model)
        if model.pretrained_cfg.get("fixed_input_size"):
            allowed = {"img_size": size} | allowed
        image, head = _sample(size, inputs), model.get_classifier()
        classes, logits = _timms_classes(model, is_stock=source == model_name), model(image)
        model.reset_classifier(0)
        classifier = Classifier.of_layer(head, classes, model(image), logits)
    architecture = Architecture.from_settings(backbone, size, False, None, allowed)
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
    with _fetching(name), _quiet(transformers.logging):
        whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        given = getattr(whole, "vision_config", whole)  # CLIP and its like
        kind = given.model_type
        maker, args = hugging_face.model_class(kind), hugging_face.settings_of(given)
        architecture = Architecture(hugging_face.LIBRARY, kind, allowed_arguments(kind, args, name))
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        size, crop, inputs = _as_the_processor(processor.to_dict(), architecture.channels)

        classifies = any(c.endswith("ForImageClassification") for c in whole.architectures or ())
        config = maker.config_class(**args)  # afresh, without what could name code
        if classifies and given is whole:
            config.id2label = whole.id2label
            maker = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
            maker = maker[0] if isinstance(maker, tuple) else maker
        model, report = maker.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True
        )
        if lacking := [key for key in report["missing_keys"] if "pooler.dense" not in key]:
            raise BadValue(f"{name} lacks the weights {min(lacking)}, and {len(lacking) - 1} more")
        image, classifier = _sample(size, inputs), None
        logits = getattr(model(image), "logits", None)
        backbone = hugging_face.as_backbone(model.base_model)
        if logits is not None:
            classes = [str(config.id2label[number]) for number in range(logits.shape[1])]
            *_, head = model.modules()
            classifier = Classifier.of_layer(head, classes, backbone(image), logits)
    return StoredEncoder(name, architecture, size, crop, backbone.state_dict(), inputs, classifier)


def _as_the_processor(settings: dict[str, Any], channels: int) -> tuple[int, float, Inputs]:
    sides = settings["size"]
    size = scaled = sides.get("shortest_edge") or sides["height"]
    squash = not sides.get("shortest_edge")
    if settings.get("do_center_crop"):
        size = settings["crop_size"]["height"]
    crop = min(size / scaled, 1.0)
    if settings.get("crop_pct") and size == scaled:  # ConvNeXt's rule
        crop, squash = (settings["crop_pct"], False) if size < 384 else (1.0, True)
    is_plain = abs(255 * settings.get("rescale_factor", 1 / 255) - 1) < 1e-6
    if not is_plain or settings.get("do_flip_channel_order") or settings.get("include_top"):
        raise ValueError("its image processor does more than resize, crop and normalise")
    normalises = settings.get("do_normalize")
    mean, std = (settings["image_mean"], settings["image_std"]) if normalises else (0, 1)
    interpolation = "bilinear" if settings.get("resample") == _PIL_BILINEAR else "bicubic"
    stored = {"channels": channels, "mean": mean, "std": std, "intensity": None}
    inputs = Inputs.from_stored(stored, "the image processor")
    return size, crop, replace(inputs, resizing=Resizing(interpolation, squash))


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """It would tabulate the weights that we leave out on purpose. Downloads keep their bars."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)
