import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from recipes.evaluate import evaluate
from recipes.run.report import read_metrics
from tests.images import tiny, write_parts, write_splits
from tests.optimizer_cases import assert_same
from tests.processes import ROOT, last_json, on_two_ranks, python, under_torchrun
from tests.recipes.method_cases import METHODS, PUBLISHED

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("recipes on two ranks")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("two_ranks"))
        (write_splits("d") / "train/red/empty.png").touch()
        output = on_two_ranks(Path(__file__).with_name("two_ranks.py"), "d")
    return last_json(output)


@pytest.mark.parametrize("name", METHODS)
def test_gradients_equal_one_process_on_the_joined_batch(results, name):
    whole, in_micro_batches = results["gradient errors"][name]
    assert whole < 1e-10 and in_micro_batches < 1e-10


@pytest.mark.parametrize("name", ["SimCLR", "MoCoV3"])
def test_a_compiled_loss_gathers_within_its_one_graph(results, name):
    for run in (rank[f"compiled {name}"] for rank in results["ranks"]):
        assert run["graphs"] == 1 and run["losses"] == pytest.approx(run["eager"], rel=1e-4)


def test_a_rank_that_fills_its_cache_is_waited_for(images):
    script = Path(__file__).with_name("slow_cache.py")
    assert on_two_ranks(script, images).count("cached 33 images") == 1


@pytest.mark.searches_penalties
def test_two_ranks_split_and_score_as_one_process_does():
    write_parts("d", range(41), 2)
    encoder = ROOT / "tests/released/0.1.0/encoder"
    more = [f"--model.pretrained={encoder}", "--model.optimization.optimizer.lr=1e-12"]
    more += ["--data.holdout=0.4", "--trainer.max_steps=2", "--trainer.devices=2", "--run_dir=run"]
    under_torchrun("-m", "recipes.cli", "fit", *tiny("d", *more, config="finetune"))
    logged, alone = read_metrics([("run", None)]), evaluate(encoder, "d", holdout=0.4)
    for name, key in (("top1", "linear_top1"), ("balanced", "linear_balanced")):
        assert logged[f"val/{name}"][1] == pytest.approx([alone[key]] * 2)  # the start and the end
    assert logged["val/knn_balanced"][1][0] == pytest.approx(alone["knn_balanced"])
    assert evaluate("run/last.ckpt", "d")["classifier_images"] == alone["linear_images"]


def test_torchrun_trains_inside_a_slurm_job(images):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "job", "SLURM_NTASKS": "2", "SLURM_PROCID": "0"}
    more = "--run_dir=run", "--trainer.devices=2", "--trainer.max_steps=1"
    under_torchrun("-m", "recipes.cli", "fit", *tiny(images, *more), **job)
    assert Path("run/last.ckpt").exists()


@pytest.mark.parametrize("storage", ["device", "stream"])
def test_ranks_draw_apart_and_resume_bit_for_bit(results, storage):
    first, second = results["ranks"]
    views = first[f"views {storage}"] + second[f"views {storage}"]
    assert len(set(views)) == len(views) == 24
    assert first[f"resumed {storage}"] == second[f"resumed {storage}"] == [True] * 3
    assert first[f"knn {storage}"] == second[f"knn {storage}"] == 1


@pytest.mark.parametrize("config", PUBLISHED)
def test_published_configs_train_fused_with_one_small_collective_a_step(results, config):
    first, second = (rank[config] for rank in results["ranks"])
    assert first["batch size"] == 8 and first["moved"] > 0.9 and first == second
    gathers = ["distributed.py"] * 2 * ("mocov3" in config)
    assert first["collectives"] == [[*gathers, "polling.py"]] * 7


def test_two_nodes_match_one_node_of_two_processes(images):
    def launch(nodes, node, port):
        launcher = ["-m", "torch.distributed.run", f"--nnodes={nodes}", f"--node-rank={node}"]
        launcher += [f"--nproc-per-node={2 // nodes}", "--master-addr=127.0.0.1"]
        more = [f"--trainer.num_nodes={nodes}", f"--trainer.devices={2 // nodes}"]
        more += ["--data.batch_size=4", f"--trainer.default_root_dir=nodes-{nodes}"]
        recipe = ["-m", "recipes.cli", "fit", *tiny(images, *more)]
        if nodes == 1:
            return on_two_ranks(*recipe)
        return python(*launcher, f"--master-port={port}", *recipe, OMP_NUM_THREADS="1")

    checkpoints = []
    for nodes in (1, 2):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with ThreadPoolExecutor() as pool:
            list(pool.map(launch, [nodes] * nodes, range(nodes), [port] * nodes))
        (path,) = Path(f"nodes-{nodes}").glob("*/last.ckpt")
        checkpoints.append(torch.load(path, weights_only=True))
    assert [checkpoint["global_step"] for checkpoint in checkpoints] == [3, 3]
    assert_same(*(checkpoint["state_dict"].values() for checkpoint in checkpoints))
