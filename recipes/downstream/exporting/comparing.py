"""Compare an export, as its own library opens it, with the model that it was made from."""

from dataclasses import replace

from torch import Tensor

from recipes.encoder import Encoder
from recipes.encoder.preprocessing import Transform, noise


def noise_for(encoder: Encoder, count: int = 2) -> Tensor:
    return noise(encoder.image_size, encoder.inputs, count)


def are_alike(ours: Tensor, theirs: Tensor, tolerance: float = 1e-4) -> bool:
    limit = tolerance * ours.abs().max()
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= limit)


def prepares_alike(encoder: Encoder, transform: Transform, rounds_down: bool) -> bool:
    """Whether a library prepares images as we do, but for how it resizes and rounds the crop."""
    resizing = encoder.inputs.eval_resizing._replace(rounds_down=rounds_down)
    ours = encoder.preprocessing._replace(inputs=replace(encoder.inputs, resizing=resizing))
    return not (encoder.inputs.intensity or ours.difference(transform))
