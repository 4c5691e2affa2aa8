"""An output is whole or absent: after a kill, beside a second command, and on a full disk."""

import errno
import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn

from recipes.cli import main
from recipes.evaluate import evaluate
from recipes.support import outputs
from tests.images import tiny
from tests.processes import ROOT, Forked

ENCODER = ROOT / "tests/released/0.1.0/encoder"
COMMANDS = {
    "embed": "embed {model} {images} out/a --batch_size=16 --num_workers=0",
    "predict": "predict {model} {images} out/a --batch_size=16 --num_workers=0",
    "export": "export {model} out/a",
    "export beside other files": "export {model} out",
    "evaluate --json": "evaluate {model} {images} --json=out/a --num_workers=0",
    "evaluate --save": "evaluate {model} {images} --save=out/a --num_workers=0",
    "evaluate --report": "evaluate {model} {images} --report=out/a --num_workers=0",
}
each_command = pytest.mark.parametrize("words", COMMANDS, indirect=True)
OLDER = {"older.txt": b"mine"}
# It dies before the change to the folder `out` that has the number argv[1], or after the last.
KILLED = """
import itertools, os, sys
import recipes.features.logistic, recipes.run.report.plots
from recipes.cli import main
recipes.features.logistic.PENALTIES = (1.0, 0.01)
recipes.run.report.plots._url = lambda _: ""
changes, fatal = itertools.count(), int(sys.argv[1])
def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.link", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"):
        if "out" in str(arguments[0]).split(os.sep) and next(changes) == fatal:
            os.kill(os.getpid(), 9)
sys.addaudithook(watch)
main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def model(images, tmp_path_factory):
    evaluate(ENCODER, images, save=(folder := tmp_path_factory.mktemp("model")))
    return folder


@pytest.fixture
def words(request, model, images):
    return COMMANDS[request.param].format(model=model, images=images).split()


def clear():
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    Path("out/older.txt").write_bytes(b"mine")


def files(hidden=True):
    found = {
        str(p.relative_to("out")): p.read_bytes() for p in Path("out").rglob("*") if p.is_file()
    }
    return {name: content for name, content in found.items() if hidden or name[0] != "."}


def undisturbed(words):
    clear()
    main(words)
    whole = files()
    clear()
    return whole


def fails(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    return capsys.readouterr().err


@each_command
@pytest.mark.slow
def test_killed_at_any_point(words, capsys):
    clear()
    Forked("-c", KILLED, -1, *words).output()
    whole = files()
    for point in count():
        clear()
        if (status := Forked("-c", KILLED, point, *words).wait()) == 0:
            break
        assert status == -9
        if (left := files(hidden=False)) == whole:
            assert "exists already" in fails(words, capsys)
        else:  # weights without their config do not open, and only an older folder can hold them
            assert (
                left.keys() - OLDER.keys() <= {"model.safetensors", "trained_on.safetensors"}
                and left.items() <= whole.items()
            )
            Forked("-c", KILLED, -1, *words).output()
        assert {name: content for name, content in files().items() if content} == whole
    assert point > 5


@pytest.mark.slow
def test_a_run_killed_at_any_point(images):
    words = ["fit", *tiny(images, "--run_dir=out", "--trainer.max_steps=1", "--data.num_workers=0")]
    words += ["--model.backbone_args={channels: [8, 8, 8, 8]}", "--model.hidden_dim=8"]

    def weights():
        return torch.load("out/last.ckpt", weights_only=True)["state_dict"]

    Forked("-c", KILLED, -1, *words).output()
    whole, names = weights(), files(hidden=False).keys()
    for point in count(0, 3):  # a file is replaced in four changes, so this meets each of them
        shutil.rmtree("out")
        if Forked("-c", KILLED, point, *words).wait() == 0:
            break
        Forked("-c", KILLED, -1, *words).output()
        torch.testing.assert_close(weights(), whole, atol=0, rtol=0)
        assert files(hidden=False).keys() == names
    assert point > 20


@each_command
@pytest.mark.slow
def test_twice_at_once(words):
    clear()
    Forked("-c", KILLED, -1, *words).output()
    whole = files()
    clear()
    both = [Forked("-c", KILLED, -1, *words) for _ in range(2)]
    assert sorted(process.wait() for process in both) == [0, 2] and files() == whole


def as_the_model_is_built(action):
    done = []

    def hook(*_):
        if not done:
            done.append(True)
            action()

    return nn.modules.module.register_module_parameter_registration_hook(hook)


@each_command
def test_a_second_command_is_refused_while_the_first_works(words, monkeypatch, capsys):
    monkeypatch.setattr(outputs, "_LOCK_SECONDS", 0)
    whole, errors = undisturbed(words), []
    with as_the_model_is_built(lambda: errors.append(fails(words, capsys))):
        main(words)
    assert "another command is writing out" in errors[0] and files() == whole


@each_command
@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_file_that_is_made_meanwhile_stays(words, has_hard_links, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.EPERM, "as on FAT")

    whole, name = undisturbed(words), "config.json" if words[-1] == "out" else "a"
    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    with as_the_model_is_built(lambda: Path("out", name).write_bytes(b"theirs")):
        assert f"out/{name} exists already" in fails(words, capsys)
    assert files(hidden=False) == OLDER | {name: b"theirs"}
    Path("out", name).unlink()
    main(words)
    assert files() == whole


@each_command
@pytest.mark.parametrize("room", [0.01, 0.99])
def test_on_a_full_disk(words, room, capsys):
    resource, whole = pytest.importorskip("resource"), undisturbed(words)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (int(room * max(map(len, whole.values()))), limits[1])
    )
    try:
        error = fails(words, capsys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.endswith(("out/a: File too large\n", "out: File too large\n"))
    assert files(hidden=False) == OLDER
    main(words)
    assert files() == whole


@each_command
def test_nothing_is_written_or_removed_through_a_link(words):
    whole = undisturbed(words)
    Path("mine").mkdir()
    Path("mine/model.safetensors").write_text("mine")
    name = "export" if words[-1] == "out" else "a.report" if "--report=out/a" in words else "a"
    Path(f"out/.{name}.lock").symlink_to("../mine/model.safetensors")
    Path(f"out/.{name}.partial").symlink_to("../mine")
    main(words)
    assert files() == whole and [path.read_text() for path in Path("mine").iterdir()] == ["mine"]


@pytest.mark.parametrize("output", ["json", "save"])
@pytest.mark.parametrize("name", ["file/a", "dangling"])
def test_an_output_that_is_no_use_costs_no_work(output, name, images):
    Path("file").touch()
    Path("dangling").symlink_to("nowhere")
    with as_the_model_is_built(pytest.fail), pytest.raises(OSError):
        evaluate(ENCODER, images, **{output: name})


def test_the_figures_may_go_into_the_exports_folder(images):
    result = evaluate(ENCODER, images, json="out/figures.json", save="out")
    assert files().keys() == {
        "figures.json",
        "config.json",
        "model.safetensors",
        "trained_on.safetensors",
    }
    assert json.loads(files()["figures.json"])["knn_top1"] == result["knn_top1"]
