"""Features in the fast layout, on streams and in fewer bits, against the plain model's."""

import multiprocessing
import threading
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import normalize, to_tensor

from recipes.augment import MEAN, STD
from recipes.cli import main
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.features.onednn import ProductsByOneDNN
from recipes.features.precision import float32_products
from recipes.features.streams import Streams
from recipes.predict import predict
from tests.images import packs
from tests.processes import ROOT, python
from tests.recipes.downstream.test_predict import Counting
from toolkit.errors import BadValue

ENCODER = ROOT / "tests/released/0.1.0/encoder"
CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:.*instructions, so fp32")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.mix, self.out = nn.Conv2d(8, 8, 1), nn.Linear(8, 4)

    def forward(self, images):
        return self.out(self.pooled(self.mix(self.norm(self.stem(images)).relu())))

    def pooled(self, maps):
        return maps.mean(dim=(2, 3))


class Viewing(Net):
    """It fails in the channels-last layout."""

    def pooled(self, maps):
        return maps.view(len(maps), -1)[:, ::324]


class ViewingBatches(Net):
    """It fails in that layout too, but not on one image."""

    def pooled(self, maps):
        return maps.view(len(maps) * 8, 18, 18).mean(dim=(1, 2)).view(-1, 8)


class WithFlags(Net):
    def forward(self, images):
        with torch.backends.cudnn.flags(enabled=False):
            return super().forward(images)


def embedded(net, images, name="out.npz", **options):
    """What `embed` gives, and the input that the network should have got."""
    torch.save(net.state_dict(), "own.pth")
    embed("own.pth", images, name, backbone=net, image_size=20, eval_crop=1.0, **options)
    with np.load(name) as saved:
        pixels = torch.stack([to_tensor(Image.open(path)) for path in saved["paths"]])
        return torch.from_numpy(saved["features"]), normalize(pixels, MEAN, STD)


@pytest.mark.parametrize("kind", [Net, Viewing, ViewingBatches, WithFlags])
def test_a_users_module_gives_its_own_features_and_stays_as_it_was(kind, images):
    net = kind()
    before = [(p.data_ptr(), p.stride(), p.dtype) for p in net.parameters()]
    with torch.autocast("cpu"):  # which is the caller's, and not for us
        features, inputs = embedded(net, images)
    torch.testing.assert_close(features, net(inputs), atol=1e-5, rtol=1e-5)
    assert [(p.data_ptr(), p.stride(), p.dtype) for p in net.parameters()] == before


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_16_bits_give_what_autocast_does(precision, dtype, images):
    features, inputs = embedded(net := Net(), images, precision=precision)
    with torch.autocast("cpu", dtype):
        expected = net(inputs).float()
    assert features.dtype == net.stem.weight.dtype == torch.float32
    assert torch.equal(features, features.to(dtype).float()) and not features.allclose(net(inputs))
    torch.testing.assert_close(features, expected, atol=2 * torch.finfo(dtype).eps, rtol=0)


def test_an_overflow_in_fp16_names_the_precision(images):
    net = Net()
    net.out.weight.data.fill_(1e6)
    with pytest.raises(BadValue, match="overflow fp16: set precision to bf16"):
        embedded(net, images, precision="fp16")


@pytest.mark.parametrize(("then", "anew"), [("bf16", 33 - 8), ("fp16", 33), ("fp32", 33)])
def test_progress_is_taken_over_only_in_its_precision(then, anew, images):
    with Counting(limit=8):
        embed(ENCODER, images, "a.npz", batch_size=4, precision="bf16")
    assert packs(".")
    with Counting() as counted:
        embed(ENCODER, images, "a.npz", batch_size=4, precision=then)
    assert counted.images == anew


@pytest.mark.parametrize(
    ("precision", "cause"), [("tf32", "tf32 needs an NVIDIA GPU"), ("half", "fp32, tf32, bf16 or")]
)
def test_a_precision_that_cannot_be_applied_is_an_error(precision, cause, images):
    for command, output in ((embed, ["out"]), (predict, ["out"]), (evaluate, [])):
        with pytest.raises(BadValue, match=cause):
            command(ENCODER, images, *output, precision=precision)


def test_the_command_says_its_precision_and_warns_if_that_is_emulated(images, capsys):
    with pytest.warns(UserWarning, match="this CPU has no bf16 instructions"):
        main(["evaluate", str(ENCODER), str(images), "--precision=bf16", "--num_workers=0"])
    assert "CPU, bf16, 0 loader workers" in capsys.readouterr().out


SWITCHES = """
import torch
from recipes.features.precision import float32_products
backends = torch.backends
def state():
    switches = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    return [switch.fp32_precision for switch in switches]
for setting in SETTINGS:
    exec(setting)
    for tf32, wanted in ((False, "ieee"), (True, "tf32")):
        before = state()
        with float32_products(tf32):
            assert state() == [wanted] * 3 + ["ieee"], setting
        assert state() == before, setting
"""


@pytest.mark.slow
def test_tf32_is_as_asked_whichever_switches_the_program_has_set():
    settings = ["", "torch.set_float32_matmul_precision('medium')"]
    settings += ["backends.cudnn.allow_tf32 = False", "backends.cudnn.conv.fp32_precision = 'tf32'"]
    settings += ["backends.cuda.matmul.fp32_precision = 'ieee'", "backends.fp32_precision = 'tf32'"]
    python("-c", f"SETTINGS = {settings!r}{SWITCHES}")


@pytest.mark.parametrize("tf32", [False, True])
def test_torchs_older_switches_stay_readable(tf32):
    with float32_products(tf32):
        assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == tf32
    assert torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "highest"


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet", "resnet26"])
def test_onednns_products_are_torchs(name):
    model, images = timm.create_model(name, num_classes=0).eval(), torch.randn(6, 3, 160, 160)
    with torch.no_grad():
        expected = model(images)
        with ProductsByOneDNN(), torch.profiler.profile() as profile:
            features = model(images.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(features, expected, atol=1e-4 * expected.abs().max(), rtol=0)
    assert "aten::addmm" not in {event.key for event in profile.key_averages()}


def test_products_that_onednn_cannot_take_are_left_to_torch():
    rows, weight, bias = torch.randn(200, 8), torch.randn(4, 8), torch.randn(200, 4)

    def products():
        with torch.autocast("cpu", torch.half):
            halved = nn.functional.linear(rows, weight, None)
        return halved, nn.functional.linear(rows, weight, bias)

    with ProductsByOneDNN():
        found = products()
    torch.testing.assert_close(found, products(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("device", "side", "count", "is_safe", "expected"),
    [
        ("cpu", 224, 2, True, Streams(6, 2)),
        ("cpu", 224, 2, False, Streams(12, 1)),
        ("cpu", 32, 1, True, Streams(128, 1)),
        ("cpu", 4096, 64, True, Streams(1, 16)),
        ("cuda", 224, 2, True, Streams(128, 1)),
        ("cuda", 32, 2, True, Streams(1024, 1)),
    ],
)
def test_batches_suit_the_device(device, side, count, is_safe, expected, threads):
    threads(count)
    assert Streams.suiting(torch.device(device), side, is_safe) == expected


def test_streams_run_side_by_side_and_keep_the_order(threads):
    threads(2)
    both, read = threading.Barrier(2, timeout=30), []

    def encode(pixels):
        both.wait()
        return pixels * torch.get_num_threads()

    def batches():
        for number in range(20):
            read.append(number)
            yield number, torch.tensor(number)

    for done, (rows, features) in enumerate(Streams(1, 2).features(encode, batches(), CPU)):
        assert rows == features == done and len(read) <= done + 4
    assert done == 19 and torch.get_num_threads() == 2


def test_any_number_of_threads_writes_the_same_file(images, threads):
    size = {"image_size": 224}  # so that there are several batches
    for count in (1, 3):
        threads(count)
        embed(ENCODER, images, f"{count}.npz", **size)
    assert Path("1.npz").read_bytes() == Path("3.npz").read_bytes()
    encoder, saved = Encoder.load(ENCODER, **size), np.load("3.npz")
    pixels = (255 * to_tensor(Image.open(saved["paths"][-1]))).round().byte()
    expected = encoder.model(encoder.preprocessing(pixels)[None])[0].detach()
    np.testing.assert_allclose(saved["features"][-1], expected, atol=1e-4)


def test_a_users_module_is_called_from_one_thread(images, threads):
    threads(2)
    net, callers = Net(), set()
    net.register_forward_pre_hook(lambda *_: callers.add(threading.current_thread()))
    embedded(net, images)
    assert callers == {threading.current_thread()}


@pytest.mark.slow
def test_one_device_does_without_lightning(images):
    code = "import sys; sys.modules['lightning'] = None; from recipes.cli import main\n"
    code += f"main(['evaluate', '{ENCODER}', '{images}', '--save=model'])\n"
    code += f"main(['predict', 'model', '{images}', 'out.csv'])\nmain(['export', 'model', 'again'])"
    assert "Wrote 33 predictions" in python("-c", code)


def test_an_error_leaves_no_worker_and_the_module_as_it_was(images):
    net, others = Net(), multiprocessing.active_children()
    net.out.weight.data.fill_(1e6)
    with pytest.raises(BadValue, match="NaN") as kept:  # as a notebook keeps the last error
        embedded(net, images, precision="fp16", num_workers=1, batch_size=4)
    assert kept.traceback and multiprocessing.active_children() == others
    assert net.stem.weight.dtype == torch.float32 and net.stem.weight.is_contiguous()
