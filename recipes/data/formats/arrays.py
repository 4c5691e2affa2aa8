"""Arrays, whose axes have no names."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from recipes.data.formats.picture import Picture
from recipes.support.limits import MAX_CHANNELS
from toolkit.errors import BadValue


def from_array(array: Any) -> Picture:
    is_tensor = isinstance(array, torch.Tensor)
    if is_tensor:
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    if np.ma.is_masked(array):
        array = array.astype(np.result_type(array.dtype, np.float32)).filled(np.nan)
    values = np.asarray(array)
    if values.ndim not in (2, 3):
        raise BadValue(f"it has the shape {list(values.shape)}, and an image has two or three axes")
    values = values[..., None] if values.ndim == 2 else channels_last(values, is_tensor)
    if values.dtype == bool:
        return Picture(values * np.uint8(255))
    return Picture(values.astype(values.dtype.newbyteorder("="), copy=False))


def channels_last(values: NDArray, first_in_doubt: bool) -> NDArray:
    """Move the channels last. They are the axis beside two equal sides, or else the shorter end."""
    first, middle, last = values.shape
    if first != last and middle in (first, last) and max(first, last) <= MAX_CHANNELS:
        is_first = middle == last
    else:
        is_first = first_in_doubt if first == last else first < last
    return np.moveaxis(values, 0, 2) if is_first else values
