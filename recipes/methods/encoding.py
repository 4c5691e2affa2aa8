"""A method's backbone, and the inputs that it takes."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from recipes.data import ImageData
from recipes.encoder.backbones import Architecture
from recipes.encoder.stem import change_channels, feature_width
from recipes.inputs import Hold, Inputs
from recipes.methods.classifying import Classifying
from recipes.methods.parts import from_the_runs_seed
from toolkit.errors import BadValue
from toolkit.support import lightning_internals as internals

_INPUTS = "inputs"


class Encoding(Classifying):
    """The data settles the input settings, starting from those that the backbone knows."""

    architecture: Architecture
    backbone: nn.Module
    inputs: Inputs
    hold: Hold
    pretrained: bool
    image_size: int
    eval_crop: float
    layout: torch.memory_format
    freeze_batch_norm: bool | None

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(_note_the_inputs)

    def adapt_to_channels(self) -> None:
        """For heads that depend on `inputs.channels`: called when that has changed."""

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._keep_statistics(self.backbone)
        return self

    def freeze_statistics(self) -> None:
        self.freeze_batch_norm = True
        self._keep_statistics(self.backbone)

    def _keep_statistics(self, backbone: nn.Module) -> None:
        for layer in backbone.modules() if self.freeze_batch_norm else ():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.training = False

    def _width_at(self, size: int) -> int:
        return feature_width(self.backbone, size, self.layout, self.inputs.channels)

    def _adopt_the_datas_inputs(self, stage: str) -> None:
        data = self._data
        self._adopt_the_channels(data.inputs, stage)
        size, self.eval_crop = data.image_size, data.eval_crop
        if size == self.image_size:
            return
        self._width_at(size)
        if "img_size" in self.architecture.args:
            rank_zero_warn(
                f"this ViT was built for {self.image_size} pixels and the data has {size}, so its "
                f"positions are interpolated: give the method image_size={size}"
            )
        self.image_size = size

    def _adopt_the_channels(self, inputs: Inputs, stage: str) -> None:
        if stage == "fit" or self.hold is not Hold.IN_USE:
            self._set_inputs(inputs, keeps_weights=self.pretrained or self.hold is Hold.IN_USE)
            self.hold = Hold.IN_USE if stage == "fit" else self.hold
        else:
            self._check_channels(inputs, self.inputs, "this model")

    def _go_on_with(self, stored: Inputs, data: object, checkpoint: Mapping[str, Any]) -> None:
        """A checkpoint's settings, before its weights come."""
        inputs = stored
        if isinstance(data, ImageData):
            data.go_on_from(stored, checkpoint.get(type(data).__qualname__, {}))
            data.load(stage := self.trainer.state.fn or "fit")
            self._check_channels(data.inputs, stored, "the checkpoint")
            inputs = data.inputs if stage == "fit" else stored
        self._set_inputs(inputs, keeps_weights=False)
        self.hold = Hold.IN_USE

    @staticmethod
    def _check_channels(given: Inputs, needed: Inputs, by: str) -> None:
        if given.channels != needed.channels:
            raise BadValue(f"data.channels is {given.channels}, and {by} takes {needed.channels}")

    def _set_inputs(self, inputs: Inputs, keeps_weights: bool) -> None:
        old, new = self.inputs.channels, inputs.channels
        if new == old:
            self.inputs = inputs
            return
        with from_the_runs_seed():
            change_channels(self.backbone, self.image_size, old, new, keeps_weights)
            self.backbone.to(memory_format=self.layout)
            self.inputs, self.architecture = inputs, self.architecture.with_channels(new)
            self.architecture.check_builds(self.backbone)
            self.adapt_to_channels()

    def _take_the_inputs_of(self, weights: Mapping[str, Any]) -> None:
        """Under ddp_spawn, only a state dict comes back from the process that has met the data."""
        trainer = internals.attached_trainer(self)
        stored = getattr(weights, "_metadata", {}).get("", {}).get(_INPUTS)
        if stored and not (trainer and internals.loaded_checkpoint(trainer)):
            self._set_inputs(Inputs.from_stored(stored, "the state dict"), keeps_weights=False)
            self.hold = Hold.IN_USE


def _note_the_inputs(method: Encoding, weights: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """Beside the weights, where torch keeps each module's version, so that no key is added."""
    if method.hold is Hold.IN_USE:
        metadata[_INPUTS] = method.inputs.as_stored()
