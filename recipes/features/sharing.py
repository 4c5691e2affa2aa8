"""Share the images among ranks, and bring their features to rank zero.

Rank zero ends with a pass over whatever is missing. So it alone judges and reports the unreadable
files, as one process would, and makes up for a rank whose disk it cannot see.
"""

import math
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from recipes.data.cache import key_of
from recipes.data.images import Images, Indices, checksums
from recipes.distributed import barrier_without_timeout, gather_on_rank_zero
from recipes.features.cached import CachedFeatures
from recipes.features.extractor import Extractor
from recipes.support.data_options import option
from toolkit.errors import BadValue

if TYPE_CHECKING:
    from lightning.fabric import Fabric

_VALUES_AT_ONCE = 1 << 26  # in one gather


def _own_share(extractor: Extractor, fabric: "Fabric", rows: Indices) -> Indices:
    """This rank's rows. They are whole batches, the same ones that one process would make."""
    size = fabric.broadcast(extractor.streams.batch_size)  # another machine may choose another
    batches = math.ceil(len(rows) / size)
    start, end = (
        math.ceil(batches * rank / fabric.world_size) * size
        for rank in (fabric.global_rank, fabric.global_rank + 1)
    )
    return rows[start:end]


def _check_same_job(extractor: Extractor, fabric: "Fabric", images: Images) -> None:
    """Refuse, on all ranks, a job whose ranks' rows would not fit together."""
    settings = extractor.encoder.eval_crop, extractor.inputs, extractor.precision
    pixels = (picture.values.tobytes() for picture in extractor.sample.pictures)
    own = extractor.identity, repr(settings), key_of([checksums(images.every_key()), *pixels])
    if not fabric.strategy.reduce_boolean_decision(fabric.broadcast(own) == own):
        raise BadValue(
            "the ranks have different models, settings or images. For each to work alone, give it "
            f"an output of its own and set {option('devices')} to 1"
        )


def fill_cache(features: CachedFeatures, progress: str) -> None:
    """Compute the rows that the cache lacks. Afterwards only rank zero can read them."""
    extractor, entries = features.extractor, features.entries
    if fabric := extractor.rank.fabric:
        _check_same_job(extractor, fabric, features.images)
        own = _own_share(extractor, fabric, fabric.broadcast(entries.lacking(features.rows)))
        with barrier_without_timeout(fabric):
            features.fill(progress if fabric.is_global_zero else None, own, fabric.global_rank)
        for rows, keys in gather_on_rank_zero((own, entries.keys[own])):
            entries.keys[rows] = keys  # some have come from the images' pixels
        features.is_readable[:] = True
    with barrier_without_timeout(fabric):
        if extractor.rank.is_first:
            features.fill(progress)


def features_in_memory(
    extractor: Extractor, images: Images, progress: str | None
) -> tuple[Tensor, Indices]:
    """The readable images' features, and their indices. Only rank zero gets any."""
    rank, rows = extractor.rank, np.arange(len(images))
    features = torch.empty(len(images) if rank.is_first else 0, extractor.width)
    is_done = np.zeros(len(features), bool)
    if rank.fabric:
        _check_same_job(extractor, rank.fabric, images)
        own = _own_share(extractor, rank.fabric, rows)
        with barrier_without_timeout(rank.fabric):
            batches = extractor.batches(images, own, progress if rank.is_first else None)
            computed = [(done, values.numpy()) for done, values in extractor.computed(batches)]
        pieces = math.ceil(len(images) * extractor.width / _VALUES_AT_ONCE)
        for piece in range(pieces):
            for done, values in chain.from_iterable(gather_on_rank_zero(computed[piece::pieces])):
                features[done], is_done[done] = torch.from_numpy(values), True
    with barrier_without_timeout(rank.fabric):
        if len(missing := np.flatnonzero(~is_done)):
            for done, batch in extractor.computed(extractor.batches(images, missing, progress)):
                features[done], is_done[done] = batch, True
    return features if is_done.all() else features[is_done], np.flatnonzero(is_done)
