import csv
from pathlib import Path

import pytest

from recipes.cli import main
from recipes.fit import RecipeCLI
from recipes.methods import SimCLR
from recipes.run.catalogue import find_config, packaged
from tests.images import run, tiny, write_classes
from tests.modules import Record
from tests.optimizer_cases import assert_same
from toolkit import Rule, WarmupCosine, optim


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("name", packaged())
def test_every_config_runs_for_two_steps(name, images):
    more = ["--trainer.max_steps=2", "--data.batch_size=2", "--data.num_workers=0"]
    more += ["--trainer.limit_val_batches=0", "--trainer.enable_checkpointing=false"]
    if name.startswith(("imagenet", "photos")):  # bfloat16 crawls on most CPUs
        more += ["--data.image_size=32", "--trainer.precision=32-true"]
    cli = run(tiny(images, *more, config=name))
    assert cli.trainer.global_step == 2 and cli.trainer.callback_metrics["train/loss"].isfinite()
    assert any(
        word in find_config(name).read_text().splitlines()[0] for word in ("Follows", "Our own")
    )


def test_configs_are_listed(capsys):
    main(["configs"])
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert {"quickstart", "photos", "cifar10/byol_resnet18", "imagenet/mocov3_vit"} <= set(names)


def test_a_run_leaves_its_files_and_prints_its_results(capsys):
    write_classes("d", 9, ["<script>alert(1)", "a & $b$"])
    Path("d/a & $b$/0.png").rename('d/a & $b$/"><img onerror=x>.png')
    main(
        [
            "fit",
            *tiny(
                "d",
                "--data.holdout=0.5",
                "--tensorboard=true",
                "--trainer.enable_progress_bar=true",
            ),
        ]
    )
    (folder,) = Path("runs").iterdir()
    names = {path.name.partition(".out.")[0] for path in folder.iterdir()}
    assert names >= {"config.yaml", "metrics.csv", "last.ckpt", "report.html", "events"}

    ending = capsys.readouterr().out.splitlines()[-5:]
    for line, words in zip(
        ending, ["untrained", "raw pixels", "trained", "probe", str(folder)], strict=True
    ):
        assert words in line
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert rows[0]["step"] == "0" and rows[0]["val/knn_top1"]
    assert {"val/probe_top1", "perf/images_per_second", "perf/data_wait"} <= rows[0].keys()

    page = (folder / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page and "<img onerror" not in page
    assert page.count("src=") == page.count('src="data:image/png') > 50
    assert "Trust ratios" in page and "class_path" in page
    assert SimCLR.load_from_checkpoint(folder / "last.ckpt", weights_only=True).temperature == 0.3


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("name", ["LARS", "LAMB", "LaProp", "Adamax", "SGD"])
def test_any_optimizer_by_short_name_keeps_exclusions_and_schedule(name, images):
    key, record = "--model.optimization.optimizer", Record()
    more = [key, name, f"{key}.lr=0.96"] + ["--model.optimization.wrapper=LARSWrapper"] * (
        name == "SGD"
    )
    (optimizer,) = run(tiny(images, *more), record).trainer.optimizers
    assert type(optimizer) is getattr(optim, name, optim.LARSWrapper)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [1e-4, 0]
    assert record.first == pytest.approx([0.01, 0.02, 0.03])


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--config", "quickstrat"], "quickstrat"),
        (["--data.root", "nowhere"], "nowhere"),
        (["--data.batch_sise", "3"], "batch_sise"),
        (["--data.batch_size", "many"], "batch_size"),
        (["--data.batch_size", "0"], "batch_size"),
        (["--model.temprature", "1"], "temprature"),
        (["--model.optimization.optimizer.lr", "-1"], "lr"),
        (["--model.optimization.optimizer.variant", "mocco"], "mocco"),
        (["--model.optimization.optimizer", "Adamaxx"], "Adamaxx"),
        (["--model.optimization.optimizer", "{lr: 1"], "{lr: 1"),
        (["--model.optimization.schedule.warmup_epoch", "1"], "warmup_epoch"),
        (["--trainer.precision", "17"], "precision"),
        (["--trainer.accelerator", "abacus"], "abacus"),
        (["--optimizer", "SGD"], "--optimizer"),
        (["--ckpt_path", "gone.ckpt"], "gone.ckpt"),
        (["--ckpt_path", "bad.yaml"], "bad.yaml"),
        (["--config", "bad.yaml"], "bad.yaml"),
        (["--config", "typo.yaml"], "max_epoch"),
        (["--config", "blank.yaml"], "class_path"),
    ],
)
def test_mistakes_get_a_short_message(arguments, named, images, capsys):
    Path("bad.yaml").write_text("data: [")
    Path("typo.yaml").write_text("trainer: {max_epoch: 1}")
    Path("blank.yaml").write_text("model:\n  class_path:")
    with pytest.raises(SystemExit) as stop:
        main(["fit", *tiny(images, *arguments)])
    message = capsys.readouterr().err.partition("layerwise: error:")[2]
    assert stop.value.code == 2 and named in message and len(message) < 400, message
    assert not list(Path().glob("runs/*/*"))


@pytest.mark.parametrize(
    ("arguments", "changed"),
    [
        (["lr_scaling=null"], {"lr_scaling": None}),
        (["schedule=null"], {"schedule": None}),
        (
            ["schedule.warmup_epochs=null", "schedule.warmup_steps=3"],
            {"schedule": WarmupCosine(warmup_steps=3)},
        ),
        (["rules+={match: '*.bias', adapt: null}"], {"rules": (Rule("*.bias"),)}),
    ],
)
def test_null_on_the_command_line_unsets_a_nested_setting(arguments, changed):
    options = [f"--model.optimization.{argument}" for argument in arguments]
    built = RecipeCLI(["--config=quickstart", *options]).model.optimization
    expected = {"lr_scaling": "linear", "schedule": WarmupCosine(warmup_epochs=1)} | changed
    assert {key: getattr(built, key) for key in expected} == expected


def test_a_config_as_windows_saves_it_gives_the_same_run():
    text = find_config("quickstart").read_text().replace("1.0e-4", "1e-4").replace("\n", "\r\n")
    Path("mine.yaml").write_bytes(f"\ufeff# café\r\n{text}".encode())
    clean, mine = (RecipeCLI(["--config", name]) for name in ("quickstart", "mine.yaml"))
    assert mine.parser.dump(mine.config) == clean.parser.dump(clean.config)
    assert_same(mine.model.parameters(), clean.model.parameters())
