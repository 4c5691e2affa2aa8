import gc
import logging
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from lightning_utilities.core import rank_zero

from tests.images import write_splits
from toolkit.optim.engine import orthogonal

# For every Python that a test starts: the warm server, and those of Lightning's launchers too.
TESTS = Path(__file__).parent
os.environ["PYTHONPATH"] = f"{TESTS.parent}{os.pathsep}{TESTS / 'startup'}"
# Or Lightning would take the GPU for tests that are written for the CPU.
if not os.environ.get("LAYERWISE_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Default precisions follow the processor, and a test must mean the same on all: hide bfloat16.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_VNNI"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slow ones first, so that no worker is left with one of them at the end."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def pytest_collection_finish():
    gc.set_threshold(50_000)
    gc.freeze()  # or every collection, and every forked worker, goes through all of torch


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """A seed, scratch folders, no Hub, and none of the variables that Lightning leaves behind."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    environment = dict(os.environ)
    os.environ.update(HF_HUB_OFFLINE="1", TORCH_HOME=f"{tmp_path}-torch")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(params=["float32", "bfloat16"])
def muon_precision(request, monkeypatch):
    """What "auto" chooses on each kind of processor. torch emulates products that one lacks."""
    monkeypatch.setattr(orthogonal, "cpu_multiplies", lambda _: request.param == "bfloat16")
    return request.param


@pytest.fixture(scope="session")
def _stand_ins(tmp_path_factory):
    from tests.pretrained import fill

    return fill(tmp_path_factory.mktemp("hub"))


@pytest.fixture
def hub(_stand_ins, monkeypatch):
    """A Hugging Face cache with small stand-ins under published names."""
    monkeypatch.setenv("HF_HUB_CACHE", str(_stand_ins))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(_stand_ins))
    return _stand_ins


@pytest.fixture
def hugging_face(monkeypatch, tmp_path):
    """The library `datasets`, with its cache in the scratch folder."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hugging-face")
    return datasets


@pytest.fixture
def changes():
    """The lines that report a changed setting."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: (
        lines.append(record.getMessage()) if "Changed" in record.msg else 0
    )
    logger = rank_zero.log  # whichever of Lightning's packages was imported last has set it
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


@pytest.fixture(autouse=True)
def _charts(request, monkeypatch):
    """A report's charts are built, but to render them takes longer than most of these runs."""
    if not request.node.get_closest_marker("renders_charts"):
        monkeypatch.setattr("recipes.run.report.plots._url", lambda _: "data:image/png;base64,")


@pytest.fixture(autouse=True)
def _penalties(request, monkeypatch):
    """The search over all of the logistic regression's penalties takes a second, and is tested."""
    if not request.node.get_closest_marker("searches_penalties"):
        monkeypatch.setattr("recipes.features.logistic.PENALTIES", (1.0, 0.01))


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the report takes longer than these runs, and has its own tests."""
    monkeypatch.setattr("recipes.run.callbacks.record.write_report", lambda *_, **__: None)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """24 training and 9 validation images of three colours."""
    return write_splits(tmp_path_factory.mktemp("images"))
