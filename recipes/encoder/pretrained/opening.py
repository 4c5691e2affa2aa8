"""Helpers for opening any library's pretrained model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from recipes.encoder.budget import ModelBudget
from recipes.support.paths import EXPORT_WEIGHTS, MODEL_FILES
from toolkit.errors import BadValue, FileProblem, Refusal


@contextmanager
def fetching(name: str) -> Iterator[None]:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    except Refusal:
        raise
    except OSError as error:
        raise FileProblem(f"cannot get the weights of {name}: {error}") from error
    except Exception as error:  # the libraries have no one kind for a model that they cannot open
        raise BadValue(f"cannot open {name}: {str(error) or repr(error):.500}") from error


def weights_budget(name: str) -> ModelBudget:
    """A budget for a folder or a model on the Hub, by the size of its weights."""
    if Path(name).is_dir():
        files = [file for file in Path(name).iterdir() if file.suffix in MODEL_FILES]
    else:
        try:
            files = [Path(hf_hub_download(name, EXPORT_WEIGHTS))]
        except EntryNotFoundError:  # they are in shards, or in an older format
            return ModelBudget()
    return ModelBudget.of_bytes(sum(file.stat().st_size for file in files), name)
