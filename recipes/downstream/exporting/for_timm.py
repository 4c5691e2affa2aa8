"""An export that `timm.create_model("local-dir:...")` opens."""

from typing import Any

import timm

from recipes.downstream.exporting.comparing import are_alike, noise_for, prepares_alike
from recipes.downstream.exporting.contents import HEAD, export_files
from recipes.encoder import Encoder
from recipes.encoder.pretrained.transforms import timms_transform
from recipes.encoder.undrawn import UndrawnWeights
from recipes.support.outputs import NewFolder


def stage(output: NewFolder, encoder: Encoder, more: dict[str, bytes]) -> str | None:
    """Stage a timm export and say how to open it, or return None if timm cannot match it.

    One does for torchvision's ResNets too.
    """
    architecture = encoder.architecture
    name = architecture.name.partition(".")[0]
    if architecture.is_own or architecture.small_stem or not timm.is_model(name):
        return None
    config = _config(encoder, name)
    head = config["pretrained_cfg"]["classifier"]
    output.stage(export_files(encoder.as_stored(name), config, head) | more)
    ours = encoder.model(images := noise_for(encoder))
    try:
        with UndrawnWeights():
            opened = timm.create_model(f"local-dir:{output.unfinished}", pretrained=True).eval()
        theirs = opened(images)
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError):
        return None
    if not are_alike(encoder.classifier(ours) if encoder.classifier else ours, theirs):
        return None
    advice = f'timm opens it as create_model("local-dir:{output.folder}", pretrained=True)'
    if not prepares_alike(encoder, timms_transform(opened), rounds_down=False):
        advice += ". Its transform does not suit this model: prepare images as the manual shows"
    return advice


def _config(encoder: Encoder, name: str) -> dict[str, Any]:
    inputs, size = encoder.inputs, encoder.image_size
    usual: Any = timm.get_pretrained_cfg(name)
    args = {
        key: arg for key, arg in encoder.architecture.args.items() if "pretrained_cfg" not in key
    }
    args |= {"in_chans": inputs.channels} if inputs.channels != 3 else {}
    classes = encoder.classifier.classes if encoder.classifier else []
    head = usual.classifier if isinstance(usual.classifier, str) else HEAD
    return {
        "architecture": name,
        "num_classes": len(classes),
        "model_args": args,
        "pretrained_cfg": {
            "input_size": [inputs.channels, size, size],
            "fixed_input_size": usual.fixed_input_size,
            "interpolation": inputs.eval_resizing.interpolation,
            "crop_pct": encoder.eval_crop,
            "crop_mode": inputs.eval_crop_mode,
            "mean": list(inputs.mean),
            "std": list(inputs.std),
            "num_classes": len(classes),
            "classifier": head,
            # timm would adapt a stem that is adapted already.
            "first_conv": usual.first_conv if inputs.channels == 3 else None,
        },
    } | ({"label_names": classes} if classes else {})
