"""The encoder that a recipe trains: backbones, and their weights from a checkpoint or an export."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from recipes.encoder.backbones import Architecture
from recipes.encoder.stem import change_channels, channels_of
from recipes.encoder.stored import (
    KEY,
    StoredEncoder,
    check_fit,
    check_may_build,
    read_checkpoint,
    vetted_arguments,
)
from recipes.inputs import Inputs
from recipes.limits import ModelBudget, within
from toolkit.errors import BadValue

__all__ = ["KEY", "Encoder", "Inputs", "read_checkpoint"]


@dataclass
class Encoder:
    architecture: Architecture
    image_size: int
    eval_crop: float
    model: nn.Module
    inputs: Inputs = field(default_factory=Inputs)

    @classmethod
    def load(cls, path: str | Path, backbone: nn.Module | str | None = None) -> "Encoder":
        """From a checkpoint or an export's folder, in eval mode.

        Args:
            path: The checkpoint or the folder.
            backbone: For one of your own: a module to put the weights in, or its class path.
        """
        return cls.from_stored(StoredEncoder.read(path), backbone)

    @classmethod
    def from_stored(
        cls, stored: StoredEncoder, backbone: nn.Module | str | None = None
    ) -> "Encoder":
        architecture = _chosen(stored, backbone)
        with within(ModelBudget.of_weights(stored.weights, stored.name)):
            model = backbone if isinstance(backbone, nn.Module) else architecture.build()
        size, wanted = stored.image_size, stored.inputs.channels
        if wanted != 3 or not architecture.is_own:
            built = channels_of(model, size) if architecture.is_own else architecture.channels
            if built != wanted:
                change_channels(model, size, built, wanted, is_trained=False)
        check_fit(model, stored.weights, stored.name)
        model.load_state_dict(stored.weights)
        return cls(architecture, size, stored.eval_crop, model.eval(), stored.inputs)


def _chosen(stored: StoredEncoder, backbone: nn.Module | str | None) -> Architecture:
    was = stored.architecture
    if backbone is not None and backbone != was.as_settings()["backbone"]:
        given = Architecture.from_settings(backbone, stored.image_size, False, None, None)
        if not given.is_own:
            raise BadValue(f"backbone is for one of your own; {stored.name} knows its stock model")
        return given
    if not was.is_own:
        return was
    if backbone is None:
        check_may_build(was.name, stored.name)
    return replace(was, args=vetted_arguments(was.name, was.args, stored.name))
