"""A small Llama from transformers learns the bytes of a text, with the mixin and Muon.

The text is that of Python's `help()`, so nothing is downloaded. Muon finds the embeddings and the
output head by itself, and gives them AdamW's step.
"""

import argparse
from functools import partial
from pydoc_data.topics import topics

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM

from toolkit import Optimization, OptimizerMixin, WarmupCosine
from toolkit.optim import Muon

CONTEXT = 64
OPTIMIZERS = {
    "muon": partial(Muon, lr=16e-3, weight_decay=0.1),
    "adamw": partial(torch.optim.AdamW, lr=2e-3, weight_decay=0.1),
}


class LanguageModel(OptimizerMixin, LightningModule):
    def __init__(self, optimizer: partial) -> None:
        super().__init__()
        sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 4}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
        self.optimization = Optimization(optimizer, WarmupCosine(warmup_steps=20))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.model(batch[0], labels=batch[0]).loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val/loss", self.training_step(batch), prog_bar=True)


def load() -> tuple[TensorDataset, TensorDataset]:
    """Every tenth paragraph validates. Topics repeat one another, so each is taken once."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    training = [text for number, text in enumerate(paragraphs) if number % 10]
    return as_rows(training), as_rows(paragraphs[::10])


def as_rows(paragraphs: list[str]) -> TensorDataset:
    tokens = torch.tensor(list("\n\n".join(paragraphs).encode()))
    return TensorDataset(tokens.unfold(0, CONTEXT, CONTEXT))


def train(optimizer: partial, steps: int = 400, seed: int = 0) -> float:
    """Returns the validation loss, in nats for each byte."""
    seed_everything(seed)
    training, validation = load()
    model = LanguageModel(optimizer)
    trainer = Trainer(
        max_steps=steps, devices=1, gradient_clip_val=1.0, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(training, 32, shuffle=True, drop_last=True))
    return trainer.validate(model, DataLoader(validation, 256), verbose=False)[0]["val/loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="muon")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    print(f"validation loss {train(OPTIMIZERS[args.optimizer], args.steps):.3f}")
