"""Which parameters are embedding tables: the rules can tell, and Muon needs to know.

The mark is on the parameter, since tables have no group of their own in saved optimizers, and
ZeroRedundancyOptimizer deals out a group's parameters without their names.
"""

from torch import Tensor

_MARK = "is_lookup_table"


def mark_lookup_table(param: Tensor, is_table: bool) -> None:
    setattr(param, _MARK, is_table)


def is_lookup_table(param: Tensor) -> bool:
    return getattr(param, _MARK, False)
