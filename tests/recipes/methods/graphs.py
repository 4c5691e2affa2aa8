"""Count what torch.compile traces."""

from contextlib import contextmanager

import torch
from lightning.pytorch import Callback


@contextmanager
def traced_graphs():
    """Forward and backward are traced as usual. No code is generated, which would take minutes."""
    graphs = []

    def backend(graph, inputs, **_):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield graphs


class Losses(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.seen.append(outputs["loss"].item())
