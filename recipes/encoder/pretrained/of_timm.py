"""timm's models, by name or from a folder."""

from collections.abc import Mapping
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset

from recipes.encoder.backbones import Architecture
from recipes.encoder.budget import limit_model_size
from recipes.encoder.classifier import Classifier
from recipes.encoder.preprocessing import noise
from recipes.encoder.pretrained.opening import fetching, weights_budget
from recipes.encoder.pretrained.transforms import checked_preprocessing
from recipes.encoder.stock import find_stock
from recipes.encoder.stored import StoredEncoder, allowed_arguments
from toolkit.errors import BadValue


def from_timm(source: str, model_name: str, args: Any, name: str) -> StoredEncoder:
    """Read a timm model. `timm.create_model` takes `source`, and builds `model_name`."""
    with fetching(name):
        architecture = timms_architecture(model_name, args, name)
        with limit_model_size(None if source == model_name else weights_budget(name)):
            model = timm.create_model(source, pretrained=True)
        return of_timms_model(
            model, architecture, _timms_classes(model, source == model_name), name
        )


def timms_architecture(model_name: str, args: Any, name: str) -> Architecture:
    if find_stock(backbone := f"timm/{model_name}") != ("timm", model_name):
        raise BadValue(f"{name} names the model {model_name[:80]!r}, which this timm lacks")
    allowed = allowed_arguments(backbone, args, name)
    if allowed != args:  # timm reads them again itself
        raise BadValue(f"the model_args of {name} name other weights, which they may not")
    allowed.pop("num_classes", None)
    return Architecture("timm", model_name, allowed)


def of_timms_model(
    model: Any, given: Architecture, classes: list[str], name: str, problem_type: str | None = None
) -> StoredEncoder:
    size, crop, inputs = checked_preprocessing(given, model.eval(), name)
    args = ({"img_size": size} if model.pretrained_cfg.get("fixed_input_size") else {}) | given.args
    image, head = noise(size, inputs), model.get_classifier()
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
