"""What a release stored opens whole today."""

import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from recipes.encoder import Encoder
from recipes.methods import SimCLR
from tests.documents import examples, versions
from tests.images import run
from tests.optimizer_cases import KERNEL_CASES, MUON, assert_same

pytestmark = pytest.mark.usefixtures("no_report")


def releases_with(name):
    folders = sorted(path.parent for path in Path(__file__).parent.glob(f"*/{name}"))
    return pytest.mark.parametrize("release", folders, ids=lambda path: path.name)


class HoldsAtTheStart(Callback):
    def __init__(self, checkpoint):
        self.checkpoint, self.checked = checkpoint, False

    def on_train_start(self, trainer, module):
        assert trainer.global_step == self.checkpoint["global_step"] == 4
        assert_same(module.state_dict().values(), self.checkpoint["state_dict"].values())
        state, stored = trainer.optimizers[0].state_dict(), self.checkpoint["optimizer_states"][0]
        torch.testing.assert_close(state["state"], stored["state"], rtol=0, atol=0)
        self.checked = True


@releases_with("last.ckpt")
@pytest.mark.slow
def test_the_quickstart_resumes_from_its_checkpoint_and_config(release):
    start = HoldsAtTheStart(torch.load(release / "last.ckpt", weights_only=True))
    cli = run(["--ckpt_path", str(release / "last.ckpt"), "--trainer.max_steps=6"], start)
    assert start.checked and cli.trainer.global_step == 6
    assert cli.trainer.callback_metrics["train/loss"].isfinite()


@releases_with("last.ckpt")
@pytest.mark.parametrize("page", versions("docs/exporting.md"))
def test_the_checkpoint_and_the_export_hold_one_encoder(release, page):
    shutil.copytree(release / "encoder", "encoder")
    (code,) = [code for code in examples(page) if "safetensors" in code]
    exec(code, exported := {})
    images = torch.randn(2, 3, 24, 24)
    model = SimCLR.load_from_checkpoint(release / "last.ckpt", "cpu", weights_only=True).eval()
    for loaded in (
        model,
        *(Encoder.load(release / name).model for name in ("last.ckpt", "encoder")),
    ):
        torch.testing.assert_close(loaded(images), exported["model"](images))


@releases_with("optimizers.pt")
@pytest.mark.parametrize("backend", ["foreach", "fused"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", KERNEL_CASES, ids=str)
def test_optimizers_resume(release, case, dtype, backend):
    assert_resumes(release / "optimizers.pt", case, dtype, backend)


@releases_with("muon.pt")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_muon_resumes(release, dtype):
    assert_resumes(release / "muon.pt", MUON, dtype, "auto")


def assert_resumes(path, case, dtype, backend):
    sample = torch.load(path, weights_only=True)[f"{case} {dtype}"]
    params = list(map(torch.nn.Parameter, sample["weights"]))
    optimizer = case(params, lr=123.0, backend=backend)
    optimizer.load_state_dict(sample["state_dict"])
    torch.testing.assert_close(optimizer.state_dict()["state"], sample["state_dict"]["state"])
    for param, gradient in zip(params, sample["gradients"], strict=True):
        param.grad = gradient
    optimizer.step()
    torch.testing.assert_close(params, sample["next"])
