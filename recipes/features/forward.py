"""An encoder's forward pass for inference, in the layout and the precision that suit it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from recipes.augment import normalise
from recipes.encoder import Encoder
from recipes.features.onednn import ProductsByOneDNN, gains_by_onednn
from recipes.features.precision import DTYPES, float32_products
from recipes.support.inputs import Inputs
from toolkit.support.devices import moved_to, upload


@dataclass
class Forward:
    """Turns squares of pixels into features on a device. Any thread may call it while `in_use`."""

    encoder: Encoder
    inputs: Inputs
    device: torch.device
    precision: str

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Prepare the model, and leave it as it was: it may be the user's own module."""
        with (
            moved_to(self.encoder.model, self.device),
            float32_products(tf32=self.precision == "tf32"),
            self._tuned_weights() if self._can_be_tuned else nullcontext(),
        ):
            yield

    def __call__(self, pixels: Tensor) -> Tensor:
        return self.of_normalised(normalise(upload(pixels, self.device), self.inputs))

    def of_normalised(self, images: Tensor) -> Tensor:
        return self._features(images, self._can_be_tuned)

    def _features(self, images: Tensor, tuned: bool) -> Tensor:
        layout, dtype = self._layout if tuned else torch.contiguous_format, DTYPES[self.precision]
        by_onednn = tuned and gains_by_onednn(self.device)
        with (
            torch.no_grad(),
            # In float32 this turns off any autocast of the caller's.
            torch.autocast(self.device.type, dtype, dtype != torch.float32),
            ProductsByOneDNN() if by_onednn else nullcontext(),
        ):
            features = self.encoder.model(images.contiguous(memory_format=layout))
        # A copy: a ViT's features are a view that would keep all its tokens alive.
        return features.to(torch.float32, copy=True)

    @property
    def _layout(self) -> torch.memory_format:
        """Channels-last, unless cuDNN must do without tensor cores, where it would be slower."""
        is_faster = self.device.type == "cpu" or self.precision != "fp32"
        return torch.channels_last if is_faster else torch.contiguous_format

    @cached_property
    def _can_be_tuned(self) -> bool:
        """Whether the model runs when it is tuned. One that calls `view` on an image may not."""
        size = self.encoder.image_size
        # Two images, since more views are possible of one.
        blank = torch.zeros(2, self.inputs.channels, size, size, device=self.device)
        try:
            with self._tuned_weights():
                self._features(blank, tuned=True)
        except RuntimeError:
            return False
        return True

    @contextmanager
    def _tuned_weights(self) -> Iterator[None]:
        """Convert weights once, as torch and autocast would otherwise do for every batch."""
        dtype, originals = DTYPES[self.precision], dict[nn.Parameter, Tensor]()
        layers = (
            one for one in self.encoder.model.modules() if type(one) in (nn.Conv2d, nn.Linear)
        )
        try:
            for param in (param for layer in layers for param in layer.parameters(recurse=False)):
                layout = self._layout if param.ndim == 4 else torch.preserve_format
                param.data = originals.setdefault(param, param.data).to(dtype, memory_format=layout)
            yield
        finally:
            for param, values in originals.items():
                param.data = values
