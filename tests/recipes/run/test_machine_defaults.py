"""Precision and loader workers, where the user has set none."""

import multiprocessing
import os
import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from PIL import Image
from torch.utils.data import Dataset, get_worker_info

from recipes.data import ImageData
from recipes.data.loaders import worker_count
from recipes.embed import embed
from recipes.evaluate import evaluate
from recipes.predict import predict
from recipes.run.callbacks.record import RunRecord
from tests.images import folder_of, run, runner_for, tiny
from tests.modules import SaveAt
from tests.processes import ROOT
from tests.recipes.run.test_gpus import ReachedTheGPU, mocked_gpus  # noqa: F401

MODEL = ROOT / "tests/released/0.1.0/encoder"
GPUS = {"H100": 9, "V100": 7}


@pytest.fixture
def cores(monkeypatch, tmp_path):
    """Sets how many the process may use, and its container's quota."""

    def have(count, quota="max"):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)))
        (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
        monkeypatch.setattr(worker_count, "_CPU_QUOTA", tmp_path / "cpu.max")

    return have


def machine(runner):
    """That row of the summary. A mocked GPU's run ends before it is printed."""
    (record,) = [one for one in runner.trainer.callbacks if isinstance(one, RunRecord)]
    return re.search("^Machine +(.*)", record.summary(runner.trainer, runner.model), re.M)[1]


@pytest.fixture
def set_up_on(mocked_gpus, images, monkeypatch):  # noqa: F811
    """A packaged config's run, as far as where Lightning would put the model on the GPU."""

    def move(strategy):
        raise ReachedTheGPU

    def set_up(gpu, *more, config="photos", devices=1):
        mocked_gpus.update(get_device_name=gpu, get_device_capability=(GPUS[gpu], 0))
        mocked_gpus["get_arch_list"] = ["sm_70", "sm_90"]
        mocked_gpus["get_device_properties"] = SimpleNamespace(major=GPUS[gpu])
        monkeypatch.setenv("LOCAL_RANK", "0")
        monkeypatch.setattr(DDPStrategy, "setup_distributed", DDPStrategy.set_world_ranks)
        for strategy in (DDPStrategy, SingleDeviceStrategy):
            monkeypatch.setattr(strategy, "model_to_device", move)
        where = [f"--data.root={images}", f"--trainer.devices={devices}", "--data.storage=stream"]
        cli = runner_for([f"--config={config}", *where, "--data.batch_size=2", *more])
        with pytest.raises(ReachedTheGPU):
            cli.fit()
        return cli

    return set_up


@pytest.mark.parametrize("config", ["photos", "cifar10/simclr_resnet18", "imagenet/mocov3_vit"])
@pytest.mark.parametrize(("gpu", "precision"), [("H100", "bf16-mixed"), ("V100", "16-mixed")])
def test_a_packaged_config_suits_the_gpu(config, gpu, precision, set_up_on, cores):
    cores(16)
    cli = set_up_on(gpu, config=config)
    assert cli.trainer.precision == precision
    assert (cli.trainer.precision_plugin.scaler is not None) == (gpu == "V100")
    assert cli.datamodule.train_dataloader().workers == 15
    assert machine(cli) == f"{gpu}, {precision}, 15 loader workers"


def test_the_ranks_share_the_cores(set_up_on, cores):
    cores(16)
    cli = set_up_on("H100", devices=4)
    assert machine(cli) == "4 ranks on H100, bf16-mixed, 3 loader workers on each"


def test_srun_has_shared_the_cores_already(set_up_on, cores, monkeypatch):
    cores(6)
    job = {"JOB_ID": 7, "NTASKS": 4, "NTASKS_PER_NODE": 4, "CPUS_PER_TASK": 6}
    for name, value in (job | {"PROCID": 0, "LOCALID": 0, "NODEID": 0}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert set_up_on("H100", devices=4).datamodule.training_workers == 5


@pytest.mark.parametrize(
    ("setting", "precision"),
    [
        ("--trainer.precision=32-true", "32-true"),
        ("--trainer.plugins=lightning.pytorch.plugins.Precision", "32-true"),
        ("--trainer.precision=16-mixed", "16-mixed"),
    ],
)
def test_the_users_settings_win(setting, precision, set_up_on, cores):
    cores(16)
    cli = set_up_on("H100", setting, "--data.num_workers=0")
    assert (cli.trainer.precision, cli.datamodule.training_workers) == (precision, 0)


@pytest.mark.usefixtures("no_report")
def test_a_run_from_a_cpu_stays_in_float32_on_a_gpu(images, set_up_on):
    first = run(tiny(images, "--trainer.max_steps=2"), SaveAt(1))
    assert machine(first) == "CPU, 32-true, the images in memory"
    more = "--ckpt_path=1.ckpt", "--trainer.accelerator=gpu"
    assert set_up_on("H100", *more, config="quickstart").trainer.precision == "32-true"


@pytest.mark.usefixtures("no_report")
def test_a_continued_run_keeps_its_precision_unless_told(images, changes):
    arguments = tiny(images, "--run_dir=run", "--trainer.limit_val_batches=0")
    run([*arguments, "--trainer.precision=bf16-mixed", "--trainer.max_steps=1"])
    for steps in (2, 3):  # the second time, the stored settings no longer name it
        cli = run([*arguments, f"--trainer.max_steps={steps}"])
        assert (cli.trainer.precision, cli.trainer.global_step) == ("bf16-mixed", steps)
    assert not any("precision" in line for line in changes)
    last = f"--ckpt_path={folder_of(cli)}/last.ckpt"
    assert runner_for([last, "--trainer.precision=32-true"]).trainer.precision == "32-true"


def test_a_released_run_stays_in_float32():
    set_up = runner_for([f"--ckpt_path={ROOT}/tests/released/0.1.0/simclr/last.ckpt"])
    assert set_up.trainer.precision == "32-true"
    assert not any("Precision" in type(each).__name__ for each in set_up.trainer.callbacks)


def workers_for(root, **settings):
    data = ImageData(root, storage="stream", **{"image_size": 16, "batch_size": 4} | settings)
    data.setup("validate")
    return data.training_workers


@pytest.mark.parametrize(
    ("count", "quota", "workers"),
    [(1, "max", 0), (8, "max", 7), (128, "max", 16), (128, 350_000, 3)],
)
def test_workers_follow_the_usable_cores(count, quota, workers, cores, images):
    cores(count, quota)
    assert workers_for(images) == workers


def test_huge_batches_get_fewer_workers(cores, images):
    cores(64)
    assert workers_for(images, image_size=224, batch_size=4096) == 3  # 1.2 GB for each batch


def test_a_script_is_not_run_again_by_workers_that_it_did_not_ask_for(cores, images, monkeypatch):
    cores(8)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    assert workers_for(images) == 0
    for command in ("/somewhere/bin/layerwise", str(ROOT / "recipes/cli/__main__.py")):
        monkeypatch.setattr(sys, "argv", [command])
        assert workers_for(images) == 7


class Pictures(Dataset):
    """Leaves a file behind if a worker reads it."""

    def __init__(self):
        self.pixels = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), np.uint8)
        self.transform = lambda picture: picture

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, number):
        if get_worker_info():
            np.save("workers.npy", get_worker_info().num_workers)
        return Image.fromarray(self.pixels[number]), number % 2


class Archive(Pictures):
    """Opens its file at the first item."""

    def __getitem__(self, number):
        if not hasattr(self, "file"):
            self.file = zipfile.ZipFile("archive.zip", "w")
        return super().__getitem__(number)


def test_a_dataset_with_an_open_file_gets_no_workers(cores):
    cores(4)
    assert (workers_for(Pictures()), workers_for(Archive())) == (3, 0)
    data = ImageData(Pictures(), Archive(), image_size=16, batch_size=4, storage="stream")
    data.setup("validate")
    assert (data.bank_dataloader().num_workers, data.val_dataloader().num_workers) == (3, 0)
    assert worker_count.worker_count(None, data.splits) == 0


@pytest.mark.parametrize("command", ["embed", "evaluate", "predict"])
def test_inference_uses_the_cores_too(command, cores, capsys):
    cores(3)
    evaluate(MODEL, Pictures(), save="saved", num_workers=0, batch_size=4)
    assert "0 loader workers" in capsys.readouterr().out and not Path("workers.npy").exists()
    function = {"embed": embed, "evaluate": evaluate, "predict": predict}[command]
    function("saved", Pictures(), *["output"] * (command != "evaluate"), batch_size=4)
    assert "CPU, float32, 2 loader workers" in capsys.readouterr().out
    assert np.load("workers.npy") == 2


@pytest.fixture
def bfloat16_cpu(monkeypatch):
    """A processor that says that it has the instructions. torch emulates them if it has not."""
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)


@pytest.mark.usefixtures("bfloat16_cpu", "no_report")
@pytest.mark.parametrize(
    ("config", "more", "precision"),
    [
        ("quickstart", [], "bf16-mixed"),
        ("quickstart", ["--trainer.precision=32-true"], "32-true"),
        ("quickstart", ["--model.backbone=test_efficientnet"], "32-true"),
        ("cifar10/fast", [], "32-true"),
        ("cifar10/simclr_resnet18", [], "bf16-mixed"),
        ("cifar10/mocov3_vit", ["--model.backbone_args={depth: 1}"], "bf16-mixed"),
    ],
)
def test_a_cpu_takes_bfloat16_where_it_gains(config, more, precision, images):
    small = ["--trainer.limit_val_batches=0", "--data.batch_size=2"]
    cli = runner_for(tiny(images, *more, *small, config=config))
    seen = []

    def stop_at_the_first_layer(layer, _, output):
        if isinstance(layer, torch.nn.Conv2d) and cli.trainer.training and len(output) > 1:
            seen.append(output.dtype)
            raise InterruptedError

    hook = torch.nn.modules.module.register_module_forward_hook(stop_at_the_first_layer)
    with hook, pytest.raises(InterruptedError):
        cli.fit()
    assert cli.trainer.precision == precision
    assert seen == [torch.bfloat16 if precision == "bf16-mixed" else torch.float32]


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("first", ["32-true", "bf16-mixed"])
def test_a_run_keeps_its_precision_on_another_processor(first, images, bfloat16_cpu, monkeypatch):
    arguments = tiny(images, "--run_dir=run", "--trainer.limit_val_batches=0")
    for steps, is_native in ((1, first != "32-true"), (2, first == "32-true")):
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL" if is_native else "avx2")
        trainer = run([*arguments, f"--trainer.max_steps={steps}"]).trainer
        assert (trainer.precision, trainer.global_step) == (first, steps)
