"""compare, on real runs and on copies of them with other figures."""

import csv
import re
import shutil
import statistics
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from matplotlib.figure import Figure
from torch import nn

from recipes.cli import main
from recipes.compare import compare
from recipes.fit import fit
from recipes.run.comparing.settings import differing
from recipes.support.yaml_text import HEADER
from tests.images import run, tiny
from tests.processes import ROOT
from toolkit.errors import BadValue, ExistingFile, MissingFile

pytestmark = pytest.mark.usefixtures("no_report")
LR, OPTIMIZER = "model.optimization.optimizer.lr", "model.optimization.optimizer"
KNN = "val/knn_top1"


def write_run(folder, seed=0, knn=0.5, finished=True, **model):
    """Ten steps in two minutes, with a checkpoint that nothing could open."""
    (folder := Path(folder)).mkdir(parents=True)
    settings = {"seed_everything": seed, "run_dir": str(folder), "trainer": {"max_epochs": 1}}
    settings["model"] = {"class_path": "recipes.methods.SimCLR", "init_args": model}
    (folder / "config.yaml").write_text(HEADER + yaml.safe_dump(settings))
    rows = [f"step,train/loss,{KNN},perf/images_per_second,perf/seconds", "0,,0.1,,"]
    rows += ["4,3.0,,9,30", "9,2.0,,3,90", f"9,,{knn},,"]
    (folder / "metrics.csv").write_text("\n".join(rows) + "\n")
    (folder / "last.ckpt").write_text("no checkpoint")
    if finished:
        (folder / ".finished").touch()
    return folder


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def logged(folder, name):
    return [float(row[name]) for row in read_csv(Path(folder, "metrics.csv")) if row[name]]


def test_real_runs_give_their_own_scores_and_only_the_settings_that_differ(images):
    finals = {}
    for name, seed in (("SGD", 0), ("SGD", 1), ("LARS", 0)):
        optimizer = {"class_path": name, "init_args": {"lr": 0.1, "weight_decay": 0.0}}
        finals[name, seed] = fit(
            tiny(images, "--pixel_baseline=false"),
            model={"optimization": {"optimizer": optimizer}},
            seed_everything=seed,
            run_dir=f"runs/{name}-{seed}",
        ).metrics
    lars, sgd = compare("runs")
    assert (sgd[OPTIMIZER], lars[OPTIMIZER]) == ("torch.optim.SGD", "toolkit.optim.LARS")
    assert LR not in sgd and f"{OPTIMIZER}.trust_coefficient" not in sgd
    assert (sgd["seeds"], sgd["steps"], sgd["finished"]) == ([0, 1], 3, True)
    for name in (KNN, "val/probe_top1", "train/loss"):
        values = [finals["SGD", seed][name] for seed in (0, 1)]
        assert sgd[name] == pytest.approx(statistics.mean(values))
        assert sgd[f"{name}_std"] == pytest.approx(statistics.stdev(values))
        assert (lars[name], lars[f"{name}_std"]) == (pytest.approx(finals["LARS", 0][name]), None)
    assert lars["minutes"] == pytest.approx(
        24 / logged("runs/LARS-0", "perf/images_per_second")[0] / 60
    )


def test_the_text_and_the_csv(capsys):
    for seed, knn in enumerate([0.50, 0.52, 0.57]):
        write_run(f"runs/low-{seed}", seed, knn, temperature=1e-7)
    write_run("runs/high", 0, 0.25, temperature=0.5)
    main(["compare", "runs", "--csv", "table.csv"])
    lines = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]
    assert lines[:3] == [
        ["Run", "temperature", "Seeds", "kNN, %", "Loss", "Steps", "Minutes"],
        ["runs/high", "0.5", "1", "25.00", "2.000", "10", "2.0"],
        ["runs/low-0, ...", "1.0e-07", "3", "53.00 ± 3.61", "2.000 ± 0.000", "10", "2.0 ± 0.0"],
    ]
    high, low = read_csv("table.csv")
    assert (float(low["model.temperature"]), low["seeds"]) == (1e-7, "[0, 1, 2]")
    assert (low[KNN], low[f"{KNN}_std"], high[f"{KNN}_std"]) == ("0.53", "0.036056", "")


def test_an_unfinished_run_is_marked_and_in_no_mean(images, capsys):
    def stop(trainer, *_):
        if trainer.global_step == 2:
            raise RuntimeError("a crash")

    run(tiny(images, "--run_dir=runs/a"))
    with pytest.raises(RuntimeError, match="a crash"):
        crash = LambdaCallback(on_train_batch_start=stop)
        run(tiny(images, "--run_dir=runs/b", "--seed_everything=1"), crash)
    capsys.readouterr()
    whole, crashed = compare("runs", html="page.html")
    assert (whole["seeds"], whole["finished"], crashed["finished"]) == ([0], True, False)
    for text in (capsys.readouterr().out, Path("page.html").read_text(encoding="utf-8")):
        assert "runs/b (unfinished)" in text and "runs/a (unfinished)" not in text


def test_a_repeated_seed_or_folder_is_no_second_sample():
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_run(name, seed)
    rows = compare(["a", "b", "c", "./a", "c/last.ckpt"])
    assert [row["runs"] for row in rows] == [["a", "c"], ["b"]]


def test_a_run_that_went_on_in_another_folder_has_all_its_minutes(images):
    first = fit(tiny(images), run_dir="runs/first")
    fit(ckpt_path=first.checkpoint, run_dir="runs/second", trainer={"max_epochs": 2})
    seconds = sum(sum(logged(f"runs/{name}", "perf/seconds")) for name in ("first", "second"))
    Path("runs").rename("moved")
    (row,) = compare("moved/second")
    assert (row["steps"], row["minutes"]) == (6, pytest.approx(seconds / 60))
    shutil.rmtree("moved/first")
    assert "minutes" not in compare("moved/second")[0]


def test_the_page_draws_each_run_against_steps_and_minutes(monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (figures.append(f), save(f, *a, **k)))
    compare([write_run("a", knn=0.7), write_run("b", finished=False)], html="page.html")
    by_step, by_minute = figures[0].axes
    assert [line.get_linestyle() for line in by_step.lines] == ["-", "--"]
    assert by_step.lines[0].get_xydata().tolist() == [[0, 10], [9, 70]]
    assert by_minute.lines[0].get_xdata() == pytest.approx([0.1, 2])
    assert figures[1].axes[1].lines[0].get_xydata().tolist() == [[0.5, 3], [2, 2]]
    page = Path("page.html").read_text(encoding="utf-8")
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data", "data"] and "<script" not in page


def test_names_stay_text(capsys):
    names = ["=1+1", "<img src=x onerror=alert(1)>", "$\\frac$\x1b[2J"]
    folders = [write_run(name, backbone=name) for name in names]
    compare(folders, csv="table.csv", html="page.html")
    assert "\x1b" not in capsys.readouterr().out
    assert [row["model.backbone"] for row in read_csv("table.csv")] == ["'=1+1", *names[1:]]
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(Path("page.html").read_text(encoding="utf-8"))
    assert tags.count("img") == 2 and names[1] in texts


def test_no_secret_is_shown(capsys):
    for name in "ab":
        write_run(name, backbone_args={"hf_token": f"secret-{name}", "depth": name})
    compare(["a", "b"], csv="table.csv", html="page.html")
    texts = [Path(name).read_text(encoding="utf-8") for name in ("table.csv", "page.html")]
    assert all(
        "depth" in text and "secret-" not in text for text in (*texts, capsys.readouterr().out)
    )


def spec(name, **arguments):
    return {"class_path": name, "init_args": arguments}


@pytest.mark.parametrize(
    ("values", "keys"),
    [
        ([spec("A", lr=1, own=1), spec("B", lr=1)], ["x"]),
        ([spec("A", lr=1, own=1), spec("A", lr=1, own=2), spec("B", lr=2)], ["x", "x.lr", "x.own"]),
        ([spec("A", new=None), spec("A")], []),
        ([spec("A", new="teacher"), spec("A")], ["x.new"]),
        ([spec("A"), None], ["x"]),
        ([[{"grey": 0}, {"grey": 1}], [{"grey": 0}, {"grey": 0}]], ["x.1.grey"]),
        ([[{"grey": 0}], [{"grey": 0}, {"grey": 0}]], ["x"]),
        ([{"backbone_args": {"depth": 2}}, {"backbone_args": {}}], ["x.backbone_args"]),
        ([[0.2, 1], [0.3, 1]], ["x"]),
    ],
)
def test_which_settings_differ(values, keys):
    assert list(differing([{"x": value} for value in values])) == keys


def test_objects_that_no_config_shows_are_named(images, capsys):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    compare(fit(tiny(images), model={"backbone": net}).folder)
    assert "may differ unseen: model.backbone." in capsys.readouterr().out


def test_a_run_that_diverged_or_has_logged_nothing_yet():
    write_run("a", 0, "nan")
    write_run("b", 1, "inf")
    (write_run("c", finished=False) / "metrics.csv").unlink()
    diverged, new = compare(".", csv="table.csv", html="page.html")
    assert str(diverged[KNN]) == "nan" and (new["steps"], new[KNN]) == (None, None)


@pytest.mark.parametrize("release", ["0.1.0", "format-2", "format-3"])
def test_released_runs_are_compared(release):
    for name in "ab":
        shutil.copy(ROOT / "tests/released" / release / "config.yaml", write_run(name))
        Path(name, "metrics.csv").write_text(f"step,train/loss,{KNN}\n2,1.5,0.25\n")
    if release == "0.1.0":  # which marked nothing
        Path("a/.finished").unlink()
        Path("a/report.html").write_text("<p>SimCLR, 3 steps, finished</p>")
    Path("b/.finished").unlink()
    old, stopped = compare(["a", "b"], html="page.html")
    assert (old["finished"], old["steps"], old[KNN], stopped["finished"]) == (True, 3, 0.25, False)


def test_the_final_scores_outlast_a_spreadsheet_that_has_saved_the_metrics(images):
    done = fit(tiny(images))
    file = done.folder / "metrics.csv"
    file.write_text(text := file.read_text().strip(), encoding="utf-8-sig")
    assert compare(done.folder)[0][KNN] == done.metrics[KNN]
    file.write_text(text.replace(",", ";"))
    with pytest.warns(UserWarning, match="has no curves"):
        assert compare(done.folder, html="page.html")[0][KNN] == done.metrics[KNN]


def test_what_is_no_run():
    write_run("runs/a")
    Path("runs/job.log").touch()
    with pytest.warns(UserWarning, match="runs/job.log left out"):
        assert len(compare(Path("runs").iterdir())) == 1
    with pytest.raises(MissingFile, match="there is no run runs/b"):
        compare(["runs/a", "runs/b"])
    with pytest.raises(BadValue, match=r"holds config\.yaml"):
        compare("runs/job.log")
    with pytest.raises(ExistingFile):
        compare("runs", csv="new.csv", html="runs/job.log")
    with pytest.raises(BadValue, match="two files"):
        compare("runs", csv="new.csv", html="./new.csv")
    assert not Path("new.csv").exists()
