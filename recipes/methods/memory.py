"""What a method says about `micro_batch_size`."""

from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from toolkit.errors import BadValue


def check_pieces(backbone: nn.Module, size: int | None, batch_size: int) -> None:
    if size is None or size >= batch_size:
        return
    line = f"The backbone takes each batch of {batch_size:,} in pieces of {size:,}."
    norms = nn.modules.batchnorm._BatchNorm
    if any(isinstance(layer, norms) and layer.training for layer in backbone.modules()):
        if size == 1:
            raise BadValue("the backbone has BatchNorm, so micro_batch_size must be 2 or more")
        line += " Its BatchNorm normalises each piece, and moves its statistics once for each."
    rank_zero_info(line)


def memory_advice(size: int | None) -> str:
    value = f"below {size}" if size else "to 64, for example"
    return (
        f"Set model.micro_batch_size {value}: the backbone then takes that many images at a time, "
        "and the loss still sees the whole batch"
    )
