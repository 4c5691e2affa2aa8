"""The keys of config.json by which `timm.create_model("local-dir:...")` opens an export."""

from typing import Any

import timm
import torch
from torch import nn

from recipes.encoder.stored import StoredEncoder
from recipes.support.inputs import Resizing


def timms_config(stored: StoredEncoder, model: nn.Module) -> dict[str, Any]:
    """Empty, unless one of timm's stock models gives the same results with these weights.

    That includes torchvision's ResNets.
    """
    architecture, inputs, size = stored.architecture, stored.inputs, stored.image_size
    name = architecture.name.partition(".")[0]
    is_stock = architecture.library in ("timm", "torchvision") and not architecture.small_stem
    if not is_stock or not timm.is_model(name):
        return {}
    usual: Any = timm.get_pretrained_cfg(name)
    args = {key: value for key, value in architecture.args.items() if "pretrained_cfg" not in key}
    args |= {"in_chans": inputs.channels} if inputs.channels != 3 else {}
    classes = stored.classifier.classes if stored.classifier else []
    resizing = inputs.resizing or Resizing("bilinear")
    config = {
        "architecture": name,
        "num_classes": len(classes),
        "model_args": args,
        "pretrained_cfg": {
            "input_size": [inputs.channels, size, size],
            "fixed_input_size": usual.fixed_input_size,
            "interpolation": resizing.interpolation,
            "crop_pct": stored.eval_crop,
            "crop_mode": inputs.eval_crop_mode,
            "mean": list(inputs.mean),
            "std": list(inputs.std),
            "num_classes": len(classes),
            "classifier": usual.classifier,
            # timm would adapt a stem that is adapted already.
            "first_conv": usual.first_conv if inputs.channels == 3 else None,
        },
    } | ({"label_names": classes} if classes else {})
    return config if _gives_the_same(config, stored, model) else {}


@torch.no_grad()
def _gives_the_same(config: dict[str, Any], stored: StoredEncoder, model: nn.Module) -> bool:
    settings, classifier = config["pretrained_cfg"], stored.classifier
    weights = dict(stored.weights)
    if classifier:
        weights |= classifier.as_layer().state_dict(prefix=f"{settings['classifier']}.")
    with torch.random.fork_rng(devices=[]):
        image = torch.randn(1, *settings["input_size"])
        try:
            twin = timm.create_model(
                config["architecture"], pretrained_cfg=dict(settings), **config["model_args"]
            )
            twin.load_state_dict(weights)
            ours, theirs = model(image), twin.eval()(image)
            return torch.allclose(classifier(ours) if classifier else ours, theirs, 1e-4, 1e-4)
        except (AssertionError, RuntimeError, TypeError, ValueError):
            return False
