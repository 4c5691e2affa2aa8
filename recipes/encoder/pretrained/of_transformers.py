"""The models that transformers has saved."""

from dataclasses import replace
from typing import Any

import torch

from recipes.encoder import hugging_face
from recipes.encoder.backbones import Architecture
from recipes.encoder.budget import check_numbers, limit_model_size
from recipes.encoder.classifier import Classifier
from recipes.encoder.preprocessing import Preprocessing, measure, noise
from recipes.encoder.pretrained.of_timm import of_timms_model, timms_architecture
from recipes.encoder.pretrained.opening import fetching, weights_budget
from recipes.encoder.stored import StoredEncoder, allowed_arguments
from recipes.support.limits import MAX_SIDE, check_sizes
from toolkit.errors import BadValue


def from_transformers(name: str) -> StoredEncoder:
    """Read a model from a folder or the Hub. Code that it brings along is never run."""
    transformers = hugging_face.library()
    with fetching(name), hugging_face.quiet():
        whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        given = getattr(whole, "vision_config", whole)  # CLIP and its like
        kind = given.model_type
        maker = base = hugging_face.model_class(kind)
        args = hugging_face.settings_of(given)
        check_numbers(args, f"the settings of {name}")
        architecture = Architecture(hugging_face.LIBRARY, kind, allowed_arguments(kind, args, name))
        size, crop, inputs = _as_its_processor(name, architecture.channels)

        config = base.config_class(**args)  # afresh, without what could name code
        if _classifies(whole) and given is whole:
            config.id2label = whole.id2label
            maker = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
            maker = maker[0] if isinstance(maker, tuple) else maker
        model = _loaded(maker, config, name)
        backbone = next((part for part in model.modules() if isinstance(part, base)), None)
        if backbone is None:
            raise BadValue(f"{name} is a {maker.__name__}, which holds no plain image encoder")
        image, classifier = noise(size, inputs), None
        logits = None if backbone is model else model(image).logits
        hugging_face.as_backbone(backbone)
        own = hugging_face.own_arguments(backbone)
        architecture = replace(architecture, args=architecture.args | own)
        if logits is not None:
            *_, head = model.modules()
            found = head, _labels(config), backbone(image), logits
            classifier = Classifier.of_layer(*found, whole.problem_type)
    return StoredEncoder(name, architecture, size, crop, backbone.state_dict(), inputs, classifier)


def from_timm_in_transformers(model_name: str, args: Any, name: str) -> StoredEncoder:
    """Read a timm model that transformers' Trainer has saved."""
    transformers = hugging_face.library()
    with fetching(name), hugging_face.quiet():
        architecture = timms_architecture(model_name, args, name)
        config = transformers.TimmWrapperConfig.from_pretrained(name)
        classes = _labels(config) if _classifies(config) else []
        maker = transformers.TimmWrapperModel
        if classes:
            maker = transformers.TimmWrapperForImageClassification
        model = _loaded(maker, config, name).timm_model
        model.pretrained_cfg = config.pretrained_cfg
        return of_timms_model(model, architecture, classes, name, config.problem_type)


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
    budget = weights_budget(name)
    with (
        torch.device("meta"),
        limit_model_size(budget),
    ):  # transformers makes up the weights that it lacks
        maker(config)
    model, report = maker.from_pretrained(
        name, config=config, dtype=torch.float32, output_loading_info=True
    )
    if lacking := hugging_face.without_pooler(report["missing_keys"]):
        raise BadValue(f"{name} lacks the weights {min(lacking)}, and {len(lacking) - 1} more")
    return model
