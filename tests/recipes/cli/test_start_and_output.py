"""What a command checks first, what it prints, and what it leaves changed in its process."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

from recipes.cli import main
from recipes.encoder import Encoder
from tests.images import tiny, write_classes
from tests.pretrained import DINOV2
from tests.processes import ROOT, python

MODEL = str(ROOT / "tests/released/0.1.0/encoder")
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from recipes.cli import main; main()"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fit --config photos --data.root nowhere", "no folder nowhere"),
        ("fit --config photos --data.root . --data.image_size 100000", "at most 4,096"),
        ("fit --config photos --data.root . --data.views.copies 999", "at most 256"),
        ("fit --ckpt_path gone.ckpt", "no checkpoint gone.ckpt"),
        (f"embed {MODEL} . taken.npz", "taken.npz exists already"),
        (f"evaluate {MODEL} . --labels gone.csv", "no table gone.csv"),
        ("predict gone.ckpt . out.csv", "no checkpoint gone.ckpt"),
    ],
    ids=range(7),
)
def test_paths_and_limits_are_checked_before_torch_is_imported(words, cause):
    Path("taken.npz").touch()
    command = [sys.executable, "-c", WITHOUT_TORCH, *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and cause in done.stderr and done.stderr.count("\n") == 1


def test_the_summary_counts_the_images_that_are_used(no_report, capsys):
    write_classes("d/train", 8)
    write_classes("d/val", 3, first_seed=100)
    Path("d/train/red/broken.png").write_text("no image")
    with pytest.warns(UserWarning, match="broken.png"):
        main(["fit", *tiny("d", "--trainer.max_steps=1", "--run_dir=run")])
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[:6])
    assert rows == {
        "Method": "SimCLR on resnet_micro",
        "Images": "d: 24 training images, 9 validation images, 3 classes; splits train and val; "
        "1 left out as unreadable",
        "Input": "24 pixels, 3 channels, ImageNet's mean and std; the model sees 100% of an image",
        "Machine": "CPU, 32-true, the images in memory",
        "Folder": "run",
        "Classes": "training + scored images, the rarest first: blue 8 + 3, green 8 + 3, red 8 + 3",
    }


@pytest.mark.slow
def test_a_run_prints_nothing_from_a_library(images):
    command = [sys.executable, "-m", "recipes.cli", "fit", *tiny(images, "--trainer.max_steps=3")]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("Method ") and done.stderr == ""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads glibc's statistics")
def test_importing_us_and_fit_leave_torch_lightning_and_the_allocator_alone(images):
    lines = python(ROOT / "tests/recipes/cli/in_a_fresh_process.py", images).splitlines()
    assert [line for line in lines if line.startswith("Changed")] == ["Changed: []"] * 2


def test_opening_a_hugging_face_model_prints_nothing(hub, capfd):
    capfd.readouterr()
    Encoder.load(DINOV2)
    assert capfd.readouterr() == ("", "")
