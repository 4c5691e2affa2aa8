"""Keep a device busy with batches, while the calling thread reads the next ones."""

import math
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recipes.data.images import Indices

Batches = Generator[tuple[Indices, Tensor], None, None]  # rows, with their pixels or features
Encode = Callable[[Tensor], Tensor]

# In a batch. On a CPU they are for each thread, as more would fall out of its cache.
_CPU_PIXELS, _GPU_PIXELS = 6 * 224**2, 128 * 224**2
_CPU_IMAGES, _GPU_IMAGES = 128, 1024
_MAX_STREAMS = 16  # more would wait for Python's lock


@dataclass(frozen=True)
class Streams:
    """The number of batches in the model at once, each on threads of its own, and their size.

    A CPU's threads do more with a batch each than with a shared one, where they wait for one
    another after every layer.
    """

    batch_size: int
    count: int = 1

    @classmethod
    def suiting(cls, device: torch.device, image_size: int, is_thread_safe: bool) -> Self:
        if device.type != "cpu":
            return cls(min(math.ceil(_GPU_PIXELS / image_size**2), _GPU_IMAGES))
        threads, count = torch.get_num_threads(), 1
        if is_thread_safe and torch.backends.openmp.is_available():
            count = threads // math.ceil(threads / _MAX_STREAMS)
        return cls(
            min(math.ceil(threads // count * _CPU_PIXELS / image_size**2), _CPU_IMAGES), count
        )

    def features(self, encode: Encode, batches: Batches, device: torch.device) -> Batches:
        """Each batch's features on the CPU, in order."""
        if device.type != "cpu":
            return _one_ahead(encode, batches)
        if self.count > 1:
            return _on_threads(encode, batches, self.count)
        return ((rows, encode(pixels)) for rows, pixels in batches)


def _one_ahead(encode: Encode, batches: Batches) -> Batches:
    """A GPU works on one batch while the last one is stored and the next one is read."""
    started: list[tuple[Indices, Tensor]] = []
    for rows, pixels in batches:
        done = [(earlier, features.cpu()) for earlier, features in started]
        started = [(rows, encode(pixels))]
        yield from done
    yield from ((rows, features.cpu()) for rows, features in started)


def _on_threads(encode: Encode, batches: Batches, count: int) -> Batches:
    threads, started = torch.get_num_threads(), deque[tuple[Indices, Future[Tensor]]]()
    pool = ThreadPoolExecutor(count, "layerwise", torch.set_num_threads, (threads // count,))
    try:
        torch.set_num_threads(1)  # for this one, which only reads
        for rows, pixels in batches:
            started.append((rows, pool.submit(encode, pixels)))
            if len(started) >= 2 * count:
                earlier, features = started.popleft()
                yield earlier, features.result()
        yield from ((rows, features.result()) for rows, features in started)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
