"""Code that runs only with CUDA, through Lightning's own order of calls, on mocked mocked_gpus."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from timm.layers import SyncBatchNormAct
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from recipes.cli import main
from recipes.embed import embed
from recipes.process.hardware import cuda_problem
from tests.images import runner_for, tiny
from tests.processes import ROOT, Forked
from toolkit import Rule, param_groups
from toolkit.optim.engine import backends, tables
from toolkit.support.devices import upload


@pytest.fixture
def mocked_gpus(monkeypatch):
    """Eight that torch can use, until something is put on one."""
    answers = {
        "device_count": 8,
        "is_available": True,
        "get_device_capability": (8, 6),
        "get_device_name": "a mocked GPU",
        "get_arch_list": ["sm_75", "sm_80", "sm_90", "compute_90"],
        "get_device_properties": SimpleNamespace(major=8),
        "current_device": 0,
        "set_device": None,
    }
    for name in answers:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers[name])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    # The other ranks are not started, and would have GPUs of the same kind.
    monkeypatch.setattr(DDPStrategy, "reduce_boolean_decision", lambda _, value, all=True: value)
    return answers


class ReachedTheGPU(Exception):
    pass


def model_on_its_way_to_a_gpu(arguments, monkeypatch):
    """As it is when Lightning moves it, in the first of eight ranks."""

    def move(strategy):
        raise ReachedTheGPU

    monkeypatch.setenv("LOCAL_RANK", "0")  # so the other ranks count as launched
    monkeypatch.setattr(DDPStrategy, "setup_distributed", DDPStrategy.set_world_ranks)
    monkeypatch.setattr(DDPStrategy, "model_to_device", move)
    more = ["--trainer.accelerator=gpu", "--trainer.devices=8", "--data.storage=stream"]
    cli = runner_for([*arguments, *more])
    with pytest.raises(ReachedTheGPU):
        cli.fit()
    return cli.model


def norms(model):
    return [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


@pytest.mark.usefixtures("mocked_gpus")
def test_every_batchnorm_is_synchronised(images, monkeypatch):
    arguments = tiny(images, "--data.batch_size=2", config="cifar10/byol_resnet18")
    model = model_on_its_way_to_a_gpu(arguments, monkeypatch)
    assert [type(layer) for layer in norms(model)] == [nn.SyncBatchNorm] * 44
    scaled = param_groups(model, [Rule(nn.BatchNorm2d, lr_scale=0.5)], lr=1)
    assert [len(group["params"]) for group in scaled if group["lr"] == 0.5] == [2 * 2 * 20]

    model = model_on_its_way_to_a_gpu([*arguments, "--trainer.sync_batchnorm=false"], monkeypatch)
    assert not any(isinstance(layer, nn.SyncBatchNorm) for layer in norms(model))


@pytest.mark.usefixtures("mocked_gpus")
@pytest.mark.filterwarnings("ignore:model.pretrained")
def test_synchronised_norms_keep_timms_activations_and_stay_frozen(images, monkeypatch):
    more = ["--data.batch_size=2", "--model.backbone=test_efficientnet"]
    arguments = tiny(images, *more, config="cifar10/linear")
    model, plain = model_on_its_way_to_a_gpu(arguments, monkeypatch), runner_for(arguments).model
    inputs = torch.randn(2, 3, 32, 32)
    assert isinstance(model.backbone.bn1, SyncBatchNormAct)
    assert torch.equal(model(inputs), plain(inputs))


def test_a_gpu_that_torch_cannot_use_is_named_with_the_way_out(mocked_gpus, images, capsys):
    mocked_gpus["is_available"] = False
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "--config=quickstart", f"--data.root={images}"])
    message = capsys.readouterr().err
    assert "no driver that is new enough" in message and "--trainer.accelerator cpu" in message


@pytest.mark.parametrize(
    ("capability", "usable"), [((6, 1), False), ((7, 0), False), ((8, 9), True), ((12, 0), True)]
)
def test_a_gpu_that_is_too_old(mocked_gpus, capability, usable):
    mocked_gpus["get_device_capability"] = capability
    assert cuda_problem() is None if usable else "compute capability" in cuda_problem()


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], True), (["--trainer.benchmark=false"], False), (["--trainer.deterministic=warn"], False)],
)
def test_cudnn_searches_for_its_fastest_kernels(options, expected, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.backends.cudnn.benchmark = not expected
    runner_for(["--config=quickstart", *options])
    assert torch.backends.cudnn.benchmark is expected


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_only_cuda_gets_pinned_asynchronous_uploads(device):
    calls = []

    class Driver(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ not in ("to", "pin_memory"):
                return func(*args, **kwargs or {})
            calls.append((func.__name__, (kwargs or {}).get("non_blocking", False)))
            return args[0]

    with Driver():
        upload(torch.ones(2), torch.device(device))
    assert calls == ([("pin_memory", False), ("to", True)] if device == "cuda" else [("to", False)])


def test_embed_keeps_no_tokens(images):
    sources = []

    def note(module, inputs, output):
        if type(module).__name__ == "VisionTransformer":
            assert sum(not source.expired() for source in sources) <= 1
            sources.append(StorageWeakRef(output.untyped_storage()))

    with nn.modules.module.register_module_forward_hook(note):
        embed(ROOT / "tests/released/0.1.0/mocov3/last.ckpt", images, "out.npz", batch_size=4)
    assert len(sources) == 2 + 9 and np.load("out.npz")["features"].shape == (33, 24)


@pytest.fixture
def unchecked():
    backends.kernel_problem.cache_clear()
    yield
    backends.kernel_problem.cache_clear()


@pytest.mark.slow
def test_doctor_checks_every_kernel_in_every_dtype(capsys):
    main(["doctor"])
    table, _, summary = capsys.readouterr().out.partition("For a bug report:\n")
    assert table.count("  agrees") == 14 and len(summary.splitlines()) < 8
    assert f"torch {torch.__version__.partition('+')[0]}" in summary
    assert "all 14 kernels agree" in summary


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
def test_doctor_finds_a_wrong_kernel_and_an_unusable_gpu(mocked_gpus, monkeypatch, capsys):
    right = tables.scalar_table
    monkeypatch.setattr(tables, "scalar_table", lambda rows: right(rows) * np.float32(1.01))
    mocked_gpus["is_available"] = False
    with pytest.raises(SystemExit, match="1"):
        main(["doctor", "--require=cuda"])
    table, _, summary = capsys.readouterr().out.partition("For a bug report:\n")
    assert table.count("FAILS") == 14 and 'backend="foreach"' in summary
    assert "'lars' for torch.float32 disagrees with foreach" in summary
    assert "cuda:0 (8 x GPU, CUDA 13.0) cannot be used" in summary and "no usable cuda" in summary


def test_the_suite_sees_no_gpu_unless_it_is_asked_to():
    code = "import os, tests.conftest; print(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
    for asked, seen in (("", "''"), ("1", "'0'")):
        process = Forked("-c", code, CUDA_VISIBLE_DEVICES="0", LAYERWISE_TEST_GPU=asked)
        assert process.output().splitlines()[-1] == seen


def reduced_precisions():
    switches = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    return [switch.fp32_precision == "tf32" for switch in switches]


def test_inference_uses_no_tf32_and_leaves_the_switches_as_they_were(images, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    seen = []

    def note(module, inputs):
        if len(inputs[0]) > 1:  # not a trial of one image
            seen.extend(reduced_precisions())

    with nn.modules.module.register_module_forward_pre_hook(note):
        embed(ROOT / "tests/released/0.1.0/encoder", images, "out.npz")
    assert seen and not any(seen) and all(reduced_precisions())
    assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32


class Unrepeatable(nn.Module):
    """With an operation that torch cannot make deterministic even on a CPU."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def forward(self, images):
        if self.training:
            torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
        return self.layer(images.mean(dim=(2, 3)))


@pytest.mark.usefixtures("no_report")
def test_an_operation_that_is_not_deterministic_is_named_with_the_way_on(images, capsys):
    backbone = f"--model.backbone={__name__}.Unrepeatable", "--model.backbone_args=null"
    arguments = ["fit", *tiny(images, *backbone, "--trainer.max_steps=1")]
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, "--trainer.deterministic=true"])
    assert (
        "torch's put_ is not deterministic on this device. Set it to warn"
        in capsys.readouterr().err
    )
    with pytest.warns(UserWarning, match="put_ does not have a deterministic"):
        main([*arguments, "--trainer.deterministic=warn"])
