"""A Hugging Face backbone and its image processor, as `save_pretrained` writes them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL.Image import Resampling

from recipes.augment.centre_crop import resized_side
from recipes.downstream.exporting.comparing import are_alike, noise_for, prepares_alike
from recipes.downstream.exporting.contents import export_files
from recipes.encoder import Encoder, hugging_face
from recipes.encoder.stored import SAVED_BY_TRANSFORMERS, StoredEncoder
from recipes.support.outputs import NewFolder
from recipes.support.paths import EXPORT_CONFIG, EXPORT_PROCESSOR, EXPORT_WEIGHTS
from toolkit.errors import BadValue
from toolkit.support.files import errors_naming


def stage(output: NewFolder, encoder: Encoder, more: dict[str, bytes]) -> str:
    """Stage a transformers export, and return a line on how to open it."""
    stored, processor = _at_its_size(encoder), _processor(encoder)
    transform = hugging_face.processor_as_transform(processor)
    has_processor = prepares_alike(encoder, transform, rounds_down=True)
    with hugging_face.quiet(), errors_naming(output.folder):
        output.stage({})
        _as_published(stored).save_pretrained(output.unfinished, max_shard_size=1 << 60)
        weights = safetensors.torch.load((output.unfinished / EXPORT_WEIGHTS).read_bytes())
        config = json.loads((output.unfinished / EXPORT_CONFIG).read_bytes())
        del config[SAVED_BY_TRANSFORMERS]
        files = export_files(replace(stored, weights=weights), config) | more
        if has_processor:
            (written,) = processor.save_pretrained(output.unfinished)
            files[EXPORT_PROCESSOR] = Path(written).read_bytes()
        output.stage(files)
        _, own = hugging_face.split_arguments(stored.architecture.args)
        _check(output.unfinished, own, encoder, has_processor)
    arguments = ", ".join([f'"{output.folder}"', *(f"{key}={value}" for key, value in own.items())])
    advice = f"transformers opens it as AutoModel.from_pretrained({arguments})"
    if has_processor:
        return f"{advice}, with AutoImageProcessor"
    return f"{advice}. No image processor suits this model: prepare images as the manual shows"


def _at_its_size(encoder: Encoder) -> StoredEncoder:
    """Resize a ViT's positions, as most run at another size only if each call asks."""
    stored, size = encoder.as_stored("the export"), encoder.image_size
    try:
        encoder.model.forward(noise_for(encoder))  # without our hook, which asks
    except (RuntimeError, ValueError):
        args = stored.architecture.args
        sides = [size, size] if isinstance(args["image_size"], list) else size
        architecture = replace(stored.architecture, args=args | {"image_size": sides})
        weights = hugging_face.with_positions_for(encoder.model, architecture.build(), size)
        return replace(stored, architecture=architecture, weights=weights)
    return stored


def _as_published(stored: StoredEncoder) -> Any:
    """Build the model with every weight that AutoModel expects."""
    maker = hugging_face.model_class(stored.architecture.name)
    args, own = hugging_face.split_arguments(stored.architecture.args)
    config = maker.config_class(**args)
    hugging_face.see_every_patch(config)
    if hasattr(config, "pooler_act"):
        config.pooler_act, config.pooler_output_size = "linear", config.hidden_size
    with torch.device("meta"):
        model = maker(config, **own)
    pooler = {}
    if hugging_face.has_dense_pooler(model):  # which then passes the class token on
        width = config.hidden_size
        pooler = {"pooler.dense.weight": torch.eye(width), "pooler.dense.bias": torch.zeros(width)}
    model.load_state_dict(stored.weights | pooler, assign=True)
    return model


def _processor(encoder: Encoder) -> Any:
    """An image processor of DINOv2's class, which can prepare images for any other model."""
    inputs, size = encoder.inputs, encoder.image_size
    side, resizing = resized_side(size, encoder.eval_crop), inputs.eval_resizing
    return hugging_face.library().BitImageProcessor(
        size={"height": side, "width": side} if resizing.squash else {"shortest_edge": side},
        crop_size={"height": size, "width": size},
        resample=Resampling[resizing.interpolation.upper()],
        image_mean=list(inputs.mean),
        image_std=list(inputs.std),
        do_convert_rgb=inputs.channels == 3,
    )


def _check(folder: Path, own: dict[str, Any], encoder: Encoder, has_processor: bool) -> None:
    transformers, images = hugging_face.library(), noise_for(encoder)
    model, report = transformers.AutoModel.from_pretrained(folder, output_loading_info=True, **own)
    if report["missing_keys"]:
        raise _not_written(f"finds no {min(report['missing_keys'])}")
    if hugging_face.has_dense_pooler(model):
        model.pooler = None
    try:
        theirs = hugging_face.pooled(model, None, model(images))
    except (RuntimeError, ValueError) as error:
        raise _not_written(f"fails at {encoder.image_size} pixels ({error})") from error
    if not are_alike(encoder.model(images), theirs):
        raise _not_written("gives other features")
    if has_processor:
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        if not prepares_alike(encoder, hugging_face.processor_as_transform(processor), True):
            raise _not_written("prepares images in another way")


def _not_written(difference: str) -> BadValue:
    return BadValue(f"with this export transformers {difference}, so nothing is written")
