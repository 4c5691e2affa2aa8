import csv
import re
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from recipes.augment import Augment
from recipes.cli import main
from recipes.data import ImageData
from recipes.methods import SimCLR
from recipes.support.catalogue import find_config, packaged
from tests.images import folder_of, run, run_on_random_weights, runner_for, tiny, write_classes
from tests.modules import Record
from tests.optimizer_cases import assert_same
from tests.processes import ROOT, python
from toolkit import Refusal, Rule, WarmupLinear, optim

RELEASED = ROOT / "tests/released/0.1.0/last.ckpt"


@pytest.mark.usefixtures("no_report", "hub")
@pytest.mark.parametrize("name", packaged())
@pytest.mark.slow
def test_every_config_runs_for_two_steps(name, images):
    more = ["--trainer.max_steps=2", "--data.batch_size=2", "--data.num_workers=0"]
    more += ["--trainer.limit_val_batches=0", "--trainer.enable_checkpointing=false"]
    if name.startswith(("imagenet", "photos", "adapt", "finetune", "distil")):
        more.append("--data.image_size=32")
    cli = run_on_random_weights(tiny(images, *more, config=name))
    assert cli.trainer.global_step == 2 and cli.trainer.callback_metrics["train/loss"].isfinite()
    assert any(
        word in find_config(name).read_text().splitlines()[0] for word in ("Follows", "Our own")
    )


def test_configs_are_listed(capsys):
    main(["configs"])
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert {"quickstart", "photos", "cifar10/byol_resnet18", "imagenet/mocov3_vit"} <= set(names)


@pytest.mark.renders_charts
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
                "--model.optimization.optimizer=LARS",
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

    page, pictures = ((folder / name).read_text() for name in ("report.html", "pictures.html"))
    for text, fewest in ((page, 2), (pictures, 50)):
        assert "&lt;script&gt;alert(1)" in text and "<script" not in text and "onerror" not in text
        assert text.count("src=") == text.count('src="data:image/png') >= fewest
    assert "hidden_dim: 256" in (folder / "hparams.yaml").read_text()  # TensorBoard's
    assert "Trust ratios" in page and "class_path" in page
    assert SimCLR.load_from_checkpoint(folder / "last.ckpt", weights_only=True).temperature == 0.13


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("name", ["LARS", "LAMB", "LaProp", "Adamax", "SGD"])
@pytest.mark.slow
def test_any_optimizer_by_short_name_keeps_exclusions_and_schedule(name, images):
    key, record = "--model.optimization.optimizer", Record()
    more = [key, name, f"{key}.lr=0.96", "--model.optimization.lr_scaling=linear"]
    more += ["--model.optimization.schedule.warmup_epochs=1"]
    more += ["--model.optimization.wrapper=LARSWrapper"] * (name == "SGD")
    (optimizer,) = run(tiny(images, *more), record).trainer.optimizers
    assert type(optimizer) is getattr(optim, name, optim.LARSWrapper)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.02, 0]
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
        (["--model.optimization.optimizer.precision", "flot32"], "flot32"),
        (["--model.optimization.optimizer", "Adamaxx"], "Adamaxx"),
        (["--model.optimization.optimizer", "{lr: 1"], "{lr: 1"),
        (["--model.optimization.schedule.warmup_epoch", "1"], "warmup_epoch"),
        (["--trainer.precision", "17"], "precision"),
        (["--trainer.accelerator", "abacus"], "abacus"),
        (
            ["--optimizer", "SGD"],
            "Did you mean --model.optimization.optimizer?",
        ),
        (["--ckpt_path", "gone.ckpt"], "gone.ckpt"),
        (["--ckpt_path", "bad.yaml"], "bad.yaml"),
        (["--config", "bad.yaml"], "bad.yaml"),
        (["--config", "typo.yaml"], "max_epoch"),
        (["--config", "blank.yaml"], "class_path"),
        (["--config", "twice.yaml"], "key trainer twice, on lines 1 and 3"),
        (["--config", "aliases.yaml"], "limit of 100,000 values"),
        (["--config", "lower.yaml"], "Did you mean SimCLR?"),
        (["--config", "byol.yaml"], "no setting temperature in model. Its class_path"),
        (["--lr", "0.1"], "Did you mean --model.optimization.optimizer.lr?"),
        (["--epochs=3"], "Did you mean --trainer.max_epochs?"),
        (["--model.optimization.optimizer=AdamW", "--model.optimization.optimizer.lr=-1"], "AdamW"),
        (["--model.optimization.schedule.warmup_epochs=-1"], "warmup_epochs must be"),
        (["--model.backbone=resnet10t", "--model.backbone_args={in_chans: 33}"], "channels must"),
        (["--data.intensity=[4095,0]"], "from low to high"),
        (
            ["--model.backbone=vit_mini", "--data.views=[{size: 24}, {size: 12}]"],
            "cannot take 12-pixel",
        ),
        (["--model.backbone=vit_mini", "--model.backbone_args={embed_dim: 999999}"], "8.6 billion"),
        (["--model.hidden_dim=1000000000"], "at most 32,768"),
        (["--data.views=[{copies: 1000000}]"], "at most 256"),
        (["--data.views=[{copies: 200}, {copies: 200}]"], "1 to 256 in all"),
        (["--data.views=[{copies: 2, size: 100000}]"], "at most 4,096"),
        (["--data.image_size=100000"], "at most 4,096"),
        (["--data.batch_size=1"], "a batch of 2 or more"),
        (["--trainer.val_check_interval=99"], "val_check_interval"),
        (["--run_dir=bad.yaml/run"], "bad.yaml/run: Not a directory"),
    ],
)
def test_mistakes_get_a_short_message(arguments, named, images, capsys):
    Path("bad.yaml").write_text("data: [")
    Path("typo.yaml").write_text("trainer: {max_epoch: 1}")
    Path("blank.yaml").write_text("model:\n  class_path:")
    Path("twice.yaml").write_text("trainer: {max_epochs: 1}\ndata: {}\ntrainer: {devices: 1}")
    Path("byol.yaml").write_text("model: {class_path: BYOL, init_args: {temperature: 1}}")
    Path("lower.yaml").write_text("model: {class_path: simclr}")
    rows = (f"k{n}: &k{n} [{f'*k{n - 1}, ' * 10 if n else 0}]" for n in range(9))
    Path("aliases.yaml").write_text("\n".join(rows))
    with pytest.raises(SystemExit) as stop:
        main(["fit", *tiny(images, *arguments)])
    message = capsys.readouterr().err.partition("layerwise: error:")[2]
    assert stop.value.code == 2 and named in message and len(message) < 400, message
    assert message.count("\n") == 1 and not list(Path().glob("runs/*/*"))


@pytest.mark.parametrize("option", ["--trainer.devices=257", "--data.num_workers=257"])
def test_too_many_processes_are_errors_before_any_starts(option):
    with pytest.raises(Refusal, match="256"):
        runner_for(["--config=quickstart", option])


def test_a_batch_of_absurd_views_is_an_error(images):
    data = ImageData(images, image_size=16, views=[Augment(4096, copies=8)], batch_size=24)
    with pytest.raises(Refusal, match="past the limit of 8,589,934,592"):
        data.setup("fit")


class Buggy(Callback):
    def __init__(self, kind: str):
        self.kind = kind

    def on_train_batch_start(self, trainer, module, *_):
        if self.kind == "log":
            module.log("text", "is no number")
        return int("many") if self.kind == "value" else Path("gone").read_text()


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("kind", ["value", "file", "log"])
def test_a_bug_in_the_users_code_keeps_its_traceback(kind, images):
    callback = f"--trainer.callbacks={{class_path: {__name__}.Buggy, init_args: {{kind: {kind}}}}}"
    with pytest.raises((ValueError, FileNotFoundError)) as raised:
        main(["fit", *tiny(images, callback)])
    assert not isinstance(raised.value, Refusal)
    assert Path(__file__) in [entry.path for entry in raised.traceback[1:]]


@pytest.mark.usefixtures("no_report")
def test_a_changed_head_at_a_resume_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", f"--ckpt_path={RELEASED}", "--trainer.max_steps=5", "--model.hidden_dim=9"])
    message = capsys.readouterr().err.partition("layerwise: error:")[2]
    assert "projector.0.weight is [8, 16] there and [9, 16] here" in message
    assert message.count("\n") == 1


@pytest.mark.parametrize("flag", ["--config", "-c"])
def test_options_win_wherever_they_stand(flag):
    Path("more.yaml").write_text("data: {batch_size: 7, holdout: 0.3}")
    options = ["--model.temperature=0.9", "--data.global_batch_size=4"]
    cli = runner_for([*options, flag, "quickstart", f"{flag}=more.yaml"])
    assert cli.model.temperature == 0.9
    assert (cli.settings["data"]["global_batch_size"], cli.datamodule.options.holdout) == (4, 0.3)


def test_the_help_is_one_screen_of_real_options_and_needs_no_torch(capsys):
    code = "import sys, recipes.cli as c\ntry: c.main(['fit', '-h'])\n"
    *lines, loaded = python("-c", code + "finally: print('torch' in sys.modules)").splitlines()
    assert loaded == "False" and len(lines) <= 30 and max(map(len, lines)) < 90
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--help_all"])
    everything = set(re.findall(r"--[\w.]+", capsys.readouterr().out))
    common = set(re.findall(r"--[a-z][\w.]+", "\n".join(lines)))
    assert common - everything == {
        "--help_all",
        "--data.views.KEY",
        "--model.optimization.optimizer.lr",
    }
    assert "--model.backbone" in common


@pytest.mark.parametrize(
    ("arguments", "changed"),
    [
        (["lr_scaling=null"], {"lr_scaling": None}),
        (["schedule=null"], {"schedule": None}),
        (
            ["schedule.warmup_epochs=null", "schedule.warmup_steps=3"],
            {"schedule": WarmupLinear(warmup_steps=3)},
        ),
        (["rules+={match: '*.bias', adapt: null}"], {"rules": (Rule("*.bias"),)}),
    ],
)
def test_null_on_the_command_line_unsets_a_nested_setting(arguments, changed):
    options = [f"--model.optimization.{argument}" for argument in arguments]
    built = runner_for(["--config=quickstart", *options]).model.optimization
    expected = {"lr_scaling": "sqrt", "schedule": WarmupLinear(warmup_epochs=0.3)} | changed
    assert {key: getattr(built, key) for key in expected} == expected


def test_a_config_as_windows_saves_it_gives_the_same_run():
    text = find_config("quickstart").read_text().replace("0.02", "2e-2").replace("\n", "\r\n")
    Path("mine.yaml").write_bytes(f"\ufeff# café\r\n{text}".encode())
    clean, mine = (runner_for(["--config", name]) for name in ("quickstart", "mine.yaml"))
    assert mine.settings == clean.settings | {
        "data": clean.settings["data"] | {"shrink_batch": False},
        "pixel_baseline": False,
        "trust_ratios": {"every_n_steps": 50},
    }
    assert_same(mine.model.parameters(), clean.model.parameters())


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
@pytest.mark.filterwarnings("error:Be aware that when using `ckpt_path`")
def test_a_rule_takes_short_names_and_resumes_from_the_checkpoint_alone(images):
    rule = "{match: 'projector.*', optimizer: Adamax, schedule: ReduceLROnPlateau}"
    more = f"--model.optimization.rules=[{rule}]", "--model.optimization.monitor=train/loss"
    last = folder_of(run(tiny(images, *more))) / "last.ckpt"
    resumed = run([f"--ckpt_path={last}", "--trainer.max_epochs=2"])
    assert [type(part) for part in resumed.trainer.optimizers[0].parts] == [
        optim.Muon,
        optim.Adamax,
    ]
    assert resumed.trainer.global_step == 6


def test_a_batch_past_the_limit_is_refused_before_a_model_is_built():
    write_classes("d", 40)
    words = tiny("d", "--data.image_size=4096", "--model.backbone=no_such_model")
    with pytest.raises(Refusal, match="past the limit of 8,589,934,592"):
        runner_for([*words, "--data.batch_size=100"])
    with pytest.raises(Refusal, match="unknown backbone"):  # as 40 images make a smaller batch
        runner_for([*words, "--data.batch_size=100", "--data.root=d/red"])


def test_names_in_warnings_and_errors_are_escaped(capsys):
    write_classes("d", 4)
    Path("d/red/\x1b[2J.png").write_bytes(b"no image")
    Path("t.csv").write_text("path,label\nred/0.png,a\ngreen/0.png,b\n\x1b[2Jgone.png,b")
    with pytest.warns(UserWarning) as caught, pytest.raises(SystemExit):
        main(["evaluate", str(RELEASED), "d", "--labels=t.csv"])
    with pytest.warns(UserWarning) as more, pytest.raises(SystemExit):
        main(["embed", str(RELEASED), "d", "out.npz", "--max_bad_share=0"])
    said = "".join([*capsys.readouterr(), *(str(one.message) for one in [*caught, *more])])
    assert "\x1b" not in said and r"\x1b[2Jgone.png" in said and r"red/\x1b[2J.png" in said
