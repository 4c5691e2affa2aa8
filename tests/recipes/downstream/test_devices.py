"""Inference on several ranks gives what one device gives, however they were started."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from recipes.cli import main
from recipes.cli.commands import devices as parse_devices
from recipes.downstream import devices, fabric_ranks, new_ranks
from recipes.embed import embed
from recipes.evaluate import evaluate
from recipes.predict import predict
from recipes.process.cluster import Cluster, find_cluster
from tests.images import write_classes, write_clothes
from tests.processes import ROOT, Forked, last_json, on_ranks, on_two_ranks, under_torchrun
from tests.recipes.downstream.test_predict import Counting
from tests.recipes.run.test_gpus import mocked_gpus  # noqa: F401
from toolkit.errors import BadValue, ExistingFile, LostProcess

ENCODER = ROOT / "tests/released/0.1.0/encoder"
SMALL = {"batch_size": 4, "num_workers": 0}
FLAGS = ["--batch_size=4", "--num_workers=0"]


def same(*names):
    return len({Path(name).read_bytes() for name in names}) == 1


def hidden_files():
    return [path.name for path in Path().glob(".*")]


def in_the_stem(action):
    """Act on each real batch of images, in whichever rank it is."""

    def hook(layer, inputs):
        if getattr(layer, "in_channels", 0) == 3 and inputs[0].any():
            action(int(os.environ.get("LOCAL_RANK", 0)), len(inputs[0]))

    return nn.modules.module.register_module_forward_pre_hook(hook)


def note(rank, count):
    with Path(f"rank{rank}").open("a") as file:
        file.write("." * count)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_the_ranks_share_the_images_and_write_one_devices_files(count, images):
    alone = evaluate(ENCODER, images, save="model", **SMALL)
    with in_the_stem(note):
        embed(ENCODER, images, "many.npz", devices=count, **SMALL)
    shares = [len(Path(f"rank{rank}").read_text()) for rank in range(count)]
    assert shares == {2: [20, 13], 3: [12, 12, 9]}[count]
    embed(ENCODER, images, "one.npz", **SMALL)
    for name, number in (("one.csv", 1), ("many.csv", count)):
        predict("model", images, name, top_k=2, devices=number, **SMALL)
    assert evaluate(ENCODER, images, save="again", devices=count, **SMALL) == alone
    assert same("one.npz", "many.npz") and same("one.csv", "many.csv") and not hidden_files()
    assert same("model/model.safetensors", "again/model.safetensors")
    assert not torch.distributed.is_initialized() and "MASTER_PORT" not in os.environ


@pytest.mark.slow
def test_several_models_folds_and_a_report(monkeypatch):
    monkeypatch.setattr("recipes.features.sharing._VALUES_AT_ONCE", 1000)
    write_clothes("d", 90)
    Path("d/kind0/broken.png").touch()
    models = [ENCODER, ROOT / "tests/released/0.1.0/mocov3/last.ckpt"]
    with pytest.warns(UserWarning, match="broken.png"):
        alone, shared = (evaluate(models, "d", report=f"{n}", devices=n, **SMALL) for n in (1, 2))
    assert shared == alone and alone[0]["folds"] and same("1/mistakes.csv", "2/mistakes.csv")


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 10])
def test_a_dataset_without_paths_even_with_fewer_images_than_ranks(count):
    pixels = torch.randint(256, (count, 3, 20, 20), dtype=torch.uint8)
    with in_the_stem(note):
        embed(ENCODER, torch.utils.data.TensorDataset(pixels), "two.npz", devices=2, **SMALL)
    assert sum(len(path.read_text()) for path in Path().glob("rank*")) == count
    embed(ENCODER, torch.utils.data.TensorDataset(pixels), "one.npz", **SMALL)
    assert same("one.npz", "two.npz")


@pytest.mark.slow
def test_unreadable_files_are_judged_over_all_ranks():
    write_classes("d", 20)
    for name in ("blue/0", "blue/1", "blue/2", "red/0", "red/1", "red/2", "red/3"):
        Path(f"d/{name}.png").write_bytes(b"")
    with pytest.raises(BadValue, match="7 of 60 images cannot be read"):
        embed(ENCODER, "d", "a.npz", devices=2, **SMALL)
    Forked("-m", "recipes.cli", "embed", ENCODER, "d", "a.npz", "--max_bad_share=0.2").output()
    words = ["embed", ENCODER, "d", "b.npz", "--max_bad_share=0.2", "--devices=2", *FLAGS]
    printed = Forked("-m", "recipes.cli", *words).output()
    assert printed.count("skipped an image") == 7 and printed.count("7 left out as unreadable") == 1
    assert list(np.load("a.npz")["paths"]) == list(np.load("b.npz")["paths"])


@pytest.mark.slow
@pytest.mark.parametrize("then", [1, 3])
def test_a_job_that_has_lost_a_rank_goes_on_with_any_number(then, images):
    def die(rank, count):
        note(rank, count)
        if rank == 1 and len(Path("rank1").read_text()) > 8:
            os.kill(os.getpid(), signal.SIGKILL)

    with in_the_stem(die), pytest.raises(LostProcess, match="SIGKILL"):
        embed(ENCODER, images, "a.npz", devices=2, **SMALL)
    assert not Path("a.npz").exists()
    for path in Path().glob("rank*"):
        path.unlink()
    with in_the_stem(note):
        embed(ENCODER, images, "a.npz", devices=then, **SMALL)
    assert 5 <= sum(len(path.read_text()) for path in Path().glob("rank*")) <= 33 - 8
    embed(ENCODER, images, "fresh.npz", **SMALL)
    assert same("a.npz", "fresh.npz") and not hidden_files()


@pytest.mark.slow
def test_one_devices_progress_is_taken_over(images):
    with Counting(limit=12):
        embed(ENCODER, images, "a.npz", **SMALL)
    with in_the_stem(note):
        embed(ENCODER, images, "a.npz", devices=2, **SMALL)
    assert [len(Path(f"rank{rank}").read_text()) for rank in (0, 1)] == [12, 9]


@pytest.mark.slow
def test_a_ranks_error_reaches_the_caller(images, capsys):
    Path("taken.npz").touch()
    with pytest.raises(ExistingFile):
        embed(ENCODER, images, "taken.npz", devices=2)
    with (
        in_the_stem(lambda rank, _: 1 / (1 - rank)),
        pytest.raises(Exception, match="ZeroDivision"),
    ):
        embed(ENCODER, images, "a.npz", devices=2, **SMALL)
    with pytest.raises(SystemExit, match="2"):
        main(["predict", str(ENCODER), str(images), "a.csv", "--devices=2"])
    assert "has no linear classifier" in capsys.readouterr().err and not Path("a.npz").exists()


SLOW = """
import os, pathlib, sys, time
from torch import nn
from recipes.cli import main
def hook(layer, inputs):
    if getattr(layer, "in_channels", 0) == 3 and inputs[0].any():
        pathlib.Path(f"pid{os.getpid()}").touch()
        time.sleep(60)
nn.modules.module.register_module_forward_pre_hook(hook)
main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_the_ranks_end_with_the_command(number, images):
    command = Forked("-c", SLOW, "embed", ENCODER, images, "a.npz", "--devices=2", *FLAGS)
    while len(started := list(Path().glob("pid*"))) < 2 and command.poll() is None:
        time.sleep(0.05)
    ranks = [psutil.Process(int(path.name[3:])) for path in started]
    os.kill(command.pid, number)
    assert command.wait(30) != 0 and len(ranks) == 2
    _, left = psutil.wait_procs(ranks, timeout=3)
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in left)
    assert "Traceback" not in command.log.read_text() and not Path("a.npz").exists()


@pytest.mark.slow
def test_a_script_needs_no_guard_and_may_have_used_its_threads(images):
    code = "import torch; from recipes.evaluate import evaluate\n"
    code += "torch.set_num_threads(2); torch.rand(999, 999).exp().sum()\n"
    code += f"print(evaluate('{ENCODER}', '{images}', devices=2, batch_size=16)['knn_images'])"
    Path("script.py").write_text(code)
    script = Forked("script.py", OMP_NUM_THREADS="2")
    assert script.wait(100) == 0 and script.output().splitlines()[-1] == "9"


@pytest.mark.slow
def test_where_ranks_cannot_be_forked_they_are_spawned(images, monkeypatch):
    monkeypatch.setattr(devices, "can_fork", lambda: False)
    for name, number in (("one.npz", 1), ("two.npz", 2)):
        embed(ENCODER, images, name, devices=number, **SMALL)
    assert same("one.npz", "two.npz")


# Ranks that a launcher has started


@pytest.mark.slow
def test_under_torchrun(images):
    printed = under_torchrun("-m", "recipes.cli", "embed", ENCODER, images, "two.npz", *FLAGS)
    embed(ENCODER, images, "one.npz", **SMALL)
    assert printed.count("2 ranks on CPU") == printed.count("Wrote 33 rows") == 1
    assert same("one.npz", "two.npz") and not hidden_files()


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_under_srun_even_without_a_common_disk(nodes, images):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job |= {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    code = "import os, sys; from recipes.cli import main; os.chdir(sys.argv[1]); main(sys.argv[2:])"
    tasks = []
    for rank in (0, 1):
        node, local = (rank, 0) if nodes == 2 else (0, rank)
        own = {"NNODES": nodes, "PROCID": rank, "NODEID": node, "LOCALID": local}
        Path(f"node{node}").mkdir(exist_ok=True)
        variables = job | {f"SLURM_{key}": str(value) for key, value in own.items()}
        words = f"node{node}", "embed", ENCODER, images, "a.npz", *FLAGS
        tasks.append(Forked("-c", code, *words, **variables))
    first, second = (task.output() for task in tasks)
    embed(ENCODER, images, "one.npz", **SMALL)
    assert "2 ranks on CPU" in first and not second and same("one.npz", "node0/a.npz")
    assert [str(path) for path in Path().glob("node*/*")] == ["node0/a.npz"]


SCRIPT = f"""
import json, os, sys
import numpy as np, torch
from recipes.embed import embed
from recipes.evaluate import evaluate
model, images, rank = "{ENCODER}", sys.argv[1], int(os.environ["RANK"])
"""


@pytest.mark.slow
def test_each_rank_of_a_script_gets_the_results_of_every_command(images):
    code = """
embed(model, images, "a.npz", batch_size=4)
found = len(np.load("a.npz")["features"]), evaluate(model, images, batch_size=4)["knn_images"]
json.dump(found, open(f"{rank}.json", "w"))
"""
    assert on_ranks(3, "-c", SCRIPT + code, images).count("3 ranks on CPU") == 2
    assert [json.loads(Path(f"{rank}.json").read_text()) for rank in range(3)] == [[33, 9]] * 3


@pytest.mark.slow
def test_ranks_with_outputs_of_their_own_work_alone(images):
    code = "embed(model, f\"{images}/{['train', 'val'][rank]}\", f'{rank}.npz')"
    on_two_ranks("-c", SCRIPT + code, images)
    assert [len(np.load(f"{rank}.npz")["features"]) for rank in (0, 1)] == [24, 9]


@pytest.mark.slow
def test_a_training_script_may_call_on_one_rank_or_ask_for_all(images):
    code = """
torch.distributed.init_process_group("gloo")
if rank == 0:
    embed(model, images, "alone.npz", batch_size=4)
embed(model, images, "shared.npz", batch_size=4, devices="auto")
try:
    embed(model, images, "mixed.npz", mean=0.1 * rank, std=1, devices=2)
except ValueError as error:
    print(json.dumps({"error": str(error)}))
"""
    printed = on_two_ranks("-c", SCRIPT + code, images)
    assert printed.count("2 ranks on CPU") == 2 and same("alone.npz", "shared.npz")
    assert "different models, settings or images" in last_json(printed)["error"]


@pytest.mark.slow
def test_ranks_with_datasets_of_their_own_are_not_mixed(images):
    code = """
pixels = torch.full((8, 3, 20, 20), 100 * rank, dtype=torch.uint8)
try:
    embed(model, torch.utils.data.TensorDataset(pixels), "a.npz")
except ValueError as error:
    print(json.dumps({"error": str(error)}))
"""
    assert "different models" in last_json(on_two_ranks("-c", SCRIPT + code, images))["error"]


@pytest.mark.parametrize(
    ("variables", "cluster"),
    [
        ({"SLURM_STEP_ID": "0", "ENVIRONMENT": "BATCH"}, Cluster("srun", 0, 4, 2)),
        ({"ENVIRONMENT": "BATCH"}, None),
        ({"SLURM_JOB_NAME": "bash"}, None),
        ({"SLURM_NTASKS": "1"}, None),
    ],
    ids=["srun", "a batch script without srun", "a shell", "one task"],
)
def test_only_sruns_tasks_wait_for_one_another(variables, cluster):
    os.environ.update({"SLURM_NTASKS": "4", "SLURM_NNODES": "2", "SLURM_PROCID": "0"} | variables)
    assert find_cluster() == cluster


def test_devices_must_match_the_job(images):
    os.environ.update(TORCHELASTIC_RUN_ID="a", RANK="0", WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    with pytest.raises(BadValue, match="this job has 4 ranks, which devices does not match"):
        embed(ENCODER, images, "a.npz", devices=2)
    embed(ENCODER, images, "a.npz", devices=1)
    assert len(np.load("a.npz")["features"]) == 33


def test_one_device_works_alone_also_with_one_rank_on_each_machine():
    assert fabric_ranks.join(Cluster("srun", 0, 2, 2), [0], is_asked=True) is None


# Which devices


@pytest.mark.parametrize("value", [0, -2, 1000, True, 1.5, "two", [], [0], ["0"]], ids=repr)
def test_bad_devices_are_named(value, images):
    with pytest.raises(BadValue, match=r"^devices"):
        embed(ENCODER, images, "a.npz", devices=value)


@pytest.mark.parametrize(
    ("text", "chosen"),
    [("auto", [*range(8)]), ("2", [0, 1]), ("[1,3]", [1, 3]), (None, "cuda"), ("5,", "cuda:5")],
)
def test_which_gpus_are_taken(text, chosen, mocked_gpus, monkeypatch):  # noqa: F811
    monkeypatch.setattr(new_ranks, "start", lambda work, indices, forks: forks or indices)
    given = text and parse_devices(text)
    assert devices.run_on_devices(lambda rank: str(rank.device), given, ()) == chosen


def test_gpus_that_are_absent(mocked_gpus):  # noqa: F811
    for value in (9, [8], [1, 1]):
        with pytest.raises(BadValue, match="but the GPUs here are"):
            devices.run_on_devices(print, value, ())


def test_the_command_takes_all_gpus(mocked_gpus, images, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setattr(new_ranks, "start", lambda work, indices, forks: print(indices))
    main(["embed", str(ENCODER), str(images), "a.npz"])
    assert capsys.readouterr().out == f"{[*range(8)]}\n"
