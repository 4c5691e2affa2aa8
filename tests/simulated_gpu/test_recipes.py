"""Whole runs on the second device, beside the same runs on the CPU."""

import json
import shutil

import numpy as np
import pytest
import torch

from recipes.augment import Augment
from recipes.run.report import read_metrics
from tests.images import tiny, weights_file, write_bands, write_clothes
from tests.processes import ROOT
from tests.recipes.method_cases import METHODS, PUBLISHED, SMALL
from tests.released import runs
from tests.released.test_stored_runs import RELEASES, assert_reaches_the_stored_weights

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gpu")]
UNLOGGED = ["--trainer.log_every_n_steps=1000", "--trust_ratios.every_n_steps=1000"]


def assert_keeps_the_gpu_busy(run):
    assert run["devices"] == {"gpu"}
    assert max(run["syncs"][1:]) == 1  # the first step is logged
    assert run["uploaders"] <= {"toolkit/support/devices.py"}
    assert not any(update["wait"] for update in run["updates"][1:])


@pytest.mark.parametrize("config", PUBLISHED)
def test_published_configs_train_within_the_counts(gpu, config):
    run = gpu("fit", [f"--config={config}", *SMALL, *PUBLISHED[config], *UNLOGGED])
    assert_keeps_the_gpu_busy(run)
    assert run["data"].keys() == {"launch", "upload"}
    assert run["data"]["launch"] <= 100 and run["data"]["upload"] <= 4
    assert max(update["launch"] for update in run["updates"][1:]) <= 100
    assert 0 < run["metrics"]["train/loss"] < 5


def test_the_guards_and_the_noise_scale_share_one_sync(gpu, images):
    more = ["--spike_guard=true", "--trainer.accumulate_grad_batches=2", "--trainer.max_epochs=4"]
    run = gpu("fit", tiny(images, *UNLOGGED, *more, "--data.batch_size=4"))
    assert max(run["syncs"][2:]) == 1 and run["metrics"]["spikes/skipped"] == 0


@pytest.mark.parametrize("name", METHODS)
def test_every_method_ends_as_on_the_cpu(gpu, name, images):
    views = [{"blur": 0.5, "copies": 1 if name in ("MAE", "Supervised", "LinearEvaluation") else 2}]
    views += [{"size": 8, "copies": 2}] * (name == "DINO")
    settings = METHODS[name] | {"backbone": "vit_mini", "backbone_args": {"depth": 1}}
    settings |= {"clip_per_tensor": name == "DINO"}
    if name == "LinearEvaluation":
        settings["pretrained"] = weights_file("vit_mini", 16, depth=1)
    settings["optimization"] = {"optimizer": {"class_path": "LARS", "init_args": {"lr": 0.05}}}
    arguments = [f"--model={json.dumps({'class_path': name, 'init_args': settings})}"]
    arguments += [*tiny(images, *UNLOGGED)[2:], f"--data.views={json.dumps(views)}"]
    arguments += ["--data.image_size=16", "--trainer.gradient_clip_val=0.5"]
    on_gpu, on_cpu = (gpu("fit", arguments, on_the_gpu=there) for there in (True, False))
    assert_keeps_the_gpu_busy(on_gpu)
    torch.testing.assert_close(on_gpu["weights"], on_cpu["weights"], atol=1e-4, rtol=1e-4)
    assert on_gpu["metrics"] == pytest.approx(on_cpu["metrics"], rel=1e-3)


@pytest.mark.parametrize("storage", ["device", "stream"])
def test_a_resume_with_a_scaler_and_the_monitors(gpu, storage, images):
    scaler = {
        "class_path": "MixedPrecision",
        "init_args": {"precision": "16-mixed", "device": "gpu"},
    }
    more = [f"--data.storage={storage}", "--data.num_workers=1", "--data.batch_size=4"]
    more.append("--model.optimization.optimizer=LARS")  # which has trust ratios to log
    arguments = tiny(images, *more, f"--trainer.plugins={json.dumps(scaler)}")
    unbroken = gpu("fit", arguments, save_at=[3], report=True)
    resumed = gpu("fit", [*arguments, "--ckpt_path=3.ckpt"])
    assert unbroken["scaler"]["_growth_tracker"] == 6 and resumed["scaler"] == unbroken["scaler"]
    torch.testing.assert_close(resumed["weights"], unbroken["weights"], atol=1e-5, rtol=1e-4)
    assert unbroken["data"]["launch"] <= 100 and unbroken["data"]["upload"] <= 4

    on_cpu = gpu("fit", tiny(images, *more), on_the_gpu=False)
    torch.testing.assert_close(unbroken["inputs"], on_cpu["inputs"])
    ours, theirs = (read_metrics([(run["folder"], None)]) for run in (unbroken, on_cpu))
    for name in ("val/knn_top1", "val/effective_rank", "trust_ratio/projector.0.weight"):
        assert ours[name][1] == pytest.approx(theirs[name][1], rel=1e-2)
    assert "6 steps, finished" in (unbroken["folder"] / "report.html").read_text()


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_released_run_goes_on_with_the_data_that_it_would_have_had(gpu, release):
    shutil.copy(release / "simclr/last.ckpt", "last.ckpt")
    run = gpu("fit", ["--ckpt_path=last.ckpt", "--trainer.limit_val_batches=0"])
    stored = torch.load(release / "simclr/reached.pt", weights_only=True)["inputs"]
    steps = range(runs.STOPPED_AT, runs.STEPS)
    torch.testing.assert_close(run["inputs"], {step: stored[step] for step in steps})
    assert_reaches_the_stored_weights(run["weights"], release / "simclr")


@pytest.mark.parametrize("side", [32, 80])
def test_augmentation_never_waits_and_equals_the_cpus(gpu, side):
    images = torch.randint(256, (16, 3, 90, 70), dtype=torch.uint8)
    settings = {"size": side, "blur": 0.5, "solarize": 0.5, "interpolation": "bicubic"}
    view, syncs = gpu("augment", images, settings)
    torch.manual_seed(1)
    torch.testing.assert_close(view, Augment(**settings)(images))
    assert not syncs


@pytest.mark.parametrize(("count", "copies"), [(30, 2), (3, 6)])
def test_augmentation_works_in_bounded_chunks_and_without_cudnn(gpu, count, copies):
    views, largest, operations = gpu("augment_together", count, copies)
    torch.manual_seed(1)
    images = torch.randint(256, (count, 3, 80, 80), dtype=torch.uint8)
    expected = torch.stack([Augment(blur=0.5)(images, cropped=True) for _ in range(copies)])
    torch.testing.assert_close(views, expected)
    assert largest <= 8 * 3 * 80 * 80
    assert "bmm" in operations and not any("conv" in name for name in operations)


def test_a_users_backbone_is_left_where_it_was(gpu, images):
    used, left = gpu("use_own_backbone", images)
    assert "gpu" in used and left == ["cpu"] * 3


@pytest.mark.parametrize("storage", ["device", "stream"])
def test_high_depth_bands_with_turns_end_as_on_the_cpu(gpu, storage):
    write_bands("d", count=16)
    turns = {"vertical_flip": 0.5, "quarter_turns": 1.0, "rotation": 30.0}
    views = f"--data.views={json.dumps([turns | {'jitter': [0.4, 0.4, 0.2, 0.1], 'copies': 2}])}"
    arguments = tiny("d", views, f"--data.storage={storage}", *UNLOGGED)
    on_gpu, on_cpu = (gpu("fit", arguments, on_the_gpu=there) for there in (True, False))
    assert_keeps_the_gpu_busy(on_gpu)
    torch.testing.assert_close(on_gpu["inputs"], on_cpu["inputs"], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(on_gpu["weights"], on_cpu["weights"], atol=1e-3, rtol=1e-3)


def test_muon_chunks_and_the_noise_scale_end_as_on_the_cpu(gpu, images):
    muon = {"class_path": "Muon", "init_args": {"lr": 0.01, "precision": "float32", "eps": 1e-3}}
    more = f"--model.optimization.optimizer={json.dumps(muon)}", "--model.micro_batch_size=4"
    arguments = tiny(images, *more, "--trainer.accumulate_grad_batches=3", "--trainer.max_epochs=2")
    arguments += ["--trainer.log_every_n_steps=1"]
    on_gpu, on_cpu = (gpu("fit", arguments, on_the_gpu=there) for there in (True, False))
    torch.testing.assert_close(on_gpu["weights"], on_cpu["weights"], atol=1e-3, rtol=1e-3)
    noise = on_gpu["metrics"]["noise_scale"]
    assert noise == pytest.approx(on_cpu["metrics"]["noise_scale"], rel=1e-2)


def test_two_optimizers_end_as_on_the_cpu_also_after_a_resume(gpu, images):
    rules = [{"match": "projector.*", "optimizer": "LAMB", "options": {"eps": 0.1}}]
    more = f"--model.optimization.rules={json.dumps(rules)}", "--data.batch_size=4"
    arguments = tiny(images, *more, *UNLOGGED)
    unbroken = gpu("fit", arguments, save_at=[3])
    assert_keeps_the_gpu_busy(unbroken)
    resumed = gpu("fit", [*arguments, "--ckpt_path=3.ckpt"])
    for other in (resumed, gpu("fit", arguments, on_the_gpu=False)):
        torch.testing.assert_close(other["weights"], unbroken["weights"], atol=1e-3, rtol=1e-3)


MODEL = ROOT / "tests/released/0.1.0/encoder"
LARS = '--model.optimization.optimizer={"class_path": "LARS", "init_args": {"lr": 0.05}}'
STUDENT = [f"--model.teacher={MODEL}", "--model.backbone=vit_mini", "--model.teacher_cache=cache"]


@pytest.mark.parametrize(
    ("config", "more"),
    [
        ("distil", STUDENT),
        ("distil", [*STUDENT, "--model.online=true"]),
        # At the images' own size, since only a CPU resizes 8-bit pixels in whole numbers.
        (
            "finetune",
            [
                f"--model.pretrained={MODEL}",
                "--data.image_size=28",
                "--data.eval_crop=1",
                "--model.balanced=true",
            ],
        ),
    ],
)
def test_runs_with_a_trained_model_end_as_on_the_cpu(gpu, config, more):
    arguments = tiny(write_clothes("d", 60), LARS, *UNLOGGED, config=config)
    arguments += ["--data.image_size=16", "--data.num_workers=0", *more]
    on_gpu = gpu("fit", arguments)
    shutil.rmtree("cache", ignore_errors=True)
    on_cpu = gpu("fit", arguments, on_the_gpu=False)
    assert_keeps_the_gpu_busy(on_gpu)
    torch.testing.assert_close(on_gpu["weights"], on_cpu["weights"], atol=1e-2, rtol=1e-2)
    assert on_gpu["metrics"] == pytest.approx(on_cpu["metrics"], rel=1e-2)


def test_evaluate_predict_and_embed_give_what_they_give_on_the_cpu(gpu):
    write_clothes("d", 100)
    (ours, launches), (theirs, none) = (
        gpu("use_a_model", MODEL, "d", name, on_the_gpu=name == "gpu") for name in ("gpu", "cpu")
    )
    assert ours == theirs and launches > none == 0
    np.testing.assert_allclose(
        *(np.load(f"{n}.npz")["features"] for n in ("gpu", "cpu")), atol=1e-5
    )
    classes = [np.loadtxt(f"{n}.csv", str, delimiter=",", usecols=1) for n in ("gpu", "cpu")]
    assert np.array_equal(*classes)
