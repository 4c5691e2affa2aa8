"""Render a batch's pixels from its random choices, with two uploads and no device sync."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from recipes.augment import colour, spatial
from recipes.support.inputs import Inputs
from toolkit.support.devices import upload_together

HUE = 3  # its place among brightness, contrast, saturation and hue
# On a CPU, work through a batch in chunks of about this many values, which stay in the cache.
_CPU_CHUNK = 1 << 20
# On a GPU the chunks bound the memory. Each takes a few times this many floats.
_GPU_CHUNK = 1 << 25


class Draws(NamedTuple):
    """The random choices for a batch, on the CPU: acting on them never syncs with the device."""

    flip: Tensor
    jitter: Tensor
    factors: Tensor  # N x 4
    order: Tensor  # N x 4, a permutation in each row
    grey: Tensor
    blur: Tensor
    sigma: Tensor
    solarize: Tensor
    vertical_flip: Tensor
    quarters: Tensor  # 0 to 3
    degrees: Tensor


class _Plan(NamedTuple):
    """Draws as the device needs them: the rows that each operation changes, and their numbers."""

    boxes: Tensor
    flips: Tensor
    flipped: Tensor
    jittered: Tensor  # sorted by how many blends come before their hue
    blends: Tensor  # for each of those: 3 turns x 3 weights
    hues: Tensor
    grey: Tensor
    blurred: Tensor
    kernels: Tensor
    solarized: Tensor
    upturned: Tensor
    quartered: Tensor  # sorted by how many quarter turns they take
    rotated: Tensor
    rotations: Tensor


def render(
    images: Tensor,
    draws: Draws,
    boxes: Tensor | None,
    size: int,
    interpolation: spatial.Interpolation,
    inputs: Inputs,
) -> Tensor:
    """Turn images into normalised views. Without `boxes`, they have been cropped already."""
    count, channels = images.shape[:2]
    step = images_per_chunk(images, size)
    view = torch.empty(count, channels, size, size, device=images.device)
    with torch.autocast(images.device.type, enabled=False):
        for start in range(0, count, step):
            rows = slice(start, start + step)
            chunk = Draws(*(choice[rows] for choice in draws))
            on_host, hue_counts = _plan(chunk, None if boxes is None else boxes[rows], size)
            plan = _Plan(*upload_together(on_host, images.device))
            pixels = _as_floats(images[rows], copy=boxes is None)
            if boxes is None:
                _on_rows(pixels, plan.flipped, lambda some: some.flip(-1))
            else:
                pixels = spatial.resized_crop(pixels, plan.boxes, plan.flips, size, interpolation)
            _on_rows(pixels, plan.upturned, lambda some: some.flip(-2))
            if len(plan.quartered):
                by_turns = plan.quartered.split(chunk.quarters.bincount(minlength=4)[1:].tolist())
                for turns, some in enumerate(by_turns, start=1):
                    _on_rows(pixels, some, torch.rot90, turns, (2, 3))
            _on_rows(pixels, plan.rotated, spatial.rotate, plan.rotations, interpolation)
            _on_rows(pixels, plan.jittered, _jitter_, plan, on_host, hue_counts)
            _on_rows(pixels, plan.grey, colour.greyscale_)
            _on_rows(pixels, plan.blurred, spatial.gaussian_blur, plan.kernels)
            _on_rows(pixels, plan.solarized, colour.solarize_)
            if step >= count:
                return colour.normalise(pixels, inputs)
            view[rows] = colour.normalise(pixels, inputs)
    return view


def images_per_chunk(images: Tensor, size: int) -> int:
    _, channels, height, width = images.shape
    values = channels * max(height * width, size * size)
    return max((_CPU_CHUNK if images.is_cpu else _GPU_CHUNK) // values, 1)


def _as_floats(images: Tensor, copy: bool) -> Tensor:
    if images.dtype == torch.uint8:
        return images.contiguous().float().div_(255)
    return images.to(torch.float32, memory_format=torch.contiguous_format, copy=copy).contiguous()


def _plan(draws: Draws, boxes: Tensor | None, size: int) -> tuple[_Plan, list[int]]:
    """The plan, and how many jittered images have their hue after 0, 1, 2 and 3 blends."""
    masks = (draws.flip, draws.jitter, draws.grey, draws.blur, draws.solarize)
    flipped, jittered, grey, blurred, solarized = (mask.nonzero()[:, 0] for mask in masks)
    hue_turn, by_turn = (draws.order[jittered] == HUE).max(dim=1).indices.sort(stable=True)
    jittered = jittered[by_turn]
    order, factors = draws.order[jittered], draws.factors[jittered]
    is_due = order[order != HUE].view(-1, 3, 1) == torch.arange(3)  # image, turn, kind
    rotated, turned = (amounts.nonzero()[:, 0] for amounts in (draws.degrees, draws.quarters))
    plan = _Plan(
        boxes=torch.empty(0) if boxes is None else boxes,
        flips=draws.flip.float(),
        flipped=flipped,
        jittered=jittered,
        blends=colour.blend_weights(*factors[:, None, :HUE].where(is_due, 1).unbind(dim=2)),
        hues=factors[:, HUE],
        grey=grey,
        blurred=blurred,
        kernels=spatial.blur_kernels(draws.sigma[blurred], size),
        solarized=solarized,
        upturned=draws.vertical_flip.nonzero()[:, 0],
        quartered=turned[draws.quarters[turned].argsort()],
        rotated=rotated,
        rotations=spatial.rotations(draws.degrees[rotated]) if len(rotated) else torch.empty(0),
    )
    return plan, hue_turn.bincount(minlength=4).tolist()


def _jitter_(images: Tensor, plan: _Plan, on_host: _Plan, hue_counts: list[int]) -> Tensor:
    """Apply the four steps of colour jitter, in each image's own order.

    Sorted by when their hue is due, the images that need a step form slices, which are views.
    """

    def blend(turn: int, rows: slice) -> None:
        if rows.stop != 0 and (on_host.blends[rows, turn, 0] != 1).any():
            colour.blend_(images[rows], plan.blends[rows, turn])

    has_hue = bool(on_host.hues.any())
    # By each turn, the hue is done in this many leading images.
    hue_done = list(accumulate(hue_counts[:3])) if has_hue else [0, 0, 0]
    for turn, done in enumerate(hue_done):
        blend(turn, slice(done, None))
    if has_hue:
        colour.rotate_hue_(images, plan.hues)
    for turn, done in enumerate(hue_done):
        blend(turn, slice(done))
    return images


def _on_rows(pixels: Tensor, rows: Tensor, change: Callable[..., Tensor], *more: object) -> None:
    if len(rows):
        pixels.index_copy_(0, rows, change(pixels.index_select(0, rows), *more))
