"""Two processes against one."""

import csv
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy

from tests.modules import Regressor, fit, loader, trainer
from tests.processes import Forked, last_json, on_two_ranks, python
from tests.reference.knn import knn_accuracy, labelled_points
from tests.toolkit.regression import batches, scale_of_one_step
from tests.toolkit.test_mixin import Thaw
from toolkit import Optimization, WarmupCosine
from toolkit.optim import LARS, Muon

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("toolkit on two ranks")]
OPTIMIZATION = Optimization(
    partial(LARS, lr=8.0, weight_decay=0.01, trust_coefficient=0.1),
    WarmupCosine(warmup_epochs=1),
    "linear",
)
POINTS = labelled_points(303, seed=0), labelled_points(201, seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two_ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    torch.save(POINTS, folder / "knn.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return last_json(on_two_ranks(Path(__file__).with_name("two_ranks.py")))


def alone(data=None, **settings):
    model, record = fit(OPTIMIZATION, data, **{"max_epochs": 3} | settings)
    return record.first, torch.cat([param.flatten() for param in model.parameters()]).tolist()


@pytest.mark.parametrize("name", ["ddp", "zero", "zero resumed", "fsdp2", "fsdp2 resumed"])
def test_one_by_eight_equals_two_by_four_and_four_accumulated_twice(ranks, name):
    for lrs, weights in (alone(), alone(loader(4), accumulate_grad_batches=2)):
        for results in ranks:
            assert results[name]["lr"] == lrs[8 if "resumed" in name else 0 :]
            assert results[name]["weights"] == pytest.approx(weights, abs=1e-6)


def test_muons_ranks_stay_equal_bit_for_bit(ranks):
    model, _ = fit(Optimization(partial(Muon, lr=0.01, precision="float32")), max_epochs=3)
    weights = torch.cat([param.flatten() for param in model.parameters()]).tolist()
    assert ranks[0]["muon"] == ranks[1]["muon"]
    assert ranks[0]["muon"]["weights"] == pytest.approx(weights, abs=1e-5)


@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_noise_scale_takes_its_parts_from_ranks(ranks, accumulated):
    parts = [part for rank in (0, 1) for part in batches([64] * accumulated, seed=rank)]
    for results in ranks:
        assert results[f"noise scale of {accumulated}"] == pytest.approx(
            scale_of_one_step(parts), rel=1e-4
        )


def test_a_new_lr_wins_under_zero(ranks):
    assert ranks[1]["zero with half the lr"]["lr"] == [lr / 2 for lr in alone()[0][8:]]


def test_resume_with_fewer_processes(ranks, folder):
    lrs, weights = alone(ckpt_path=folder / "ddp.ckpt")
    assert lrs == ranks[0]["ddp"]["lr"][8:]
    assert weights == pytest.approx(ranks[0]["ddp"]["weights"], abs=1e-6)


def test_unfrozen_weights_stay_in_step(ranks):
    assert ranks[0]["thawed"] == ranks[1]["thawed"]
    assert ranks[0]["thawed"]["weights"] == pytest.approx(alone(callbacks=[Thaw()])[1], abs=1e-6)


@pytest.mark.parametrize("name", ["zero", "fsdp2"])
def test_trust_ratios_are_those_of_whole_tensors(ranks, folder, name):
    def read(run):
        rows = csv.DictReader((folder / run / "metrics.csv").read_text().splitlines())
        return {(row["step"], key): float(value) for row in rows for key, value in row.items()}

    assert len(read("ddp")) == 12 * (6 * 4 + 2)
    assert read(name) == pytest.approx(read("ddp"), rel=1e-3, abs=1e-6)


def test_the_guard_acts_on_all_ranks(ranks):
    for results in ranks:
        assert results["stop"].startswith("NonFiniteStep: step 11")
        assert "6 of 6 gradients of net (epoch 2, batch 3, rank 1)" in results["stop"]
    eleven_steps = Optimization(**vars(OPTIMIZATION) | {"total_steps": 12})
    model, _ = fit(eleven_steps, max_steps=11)
    weights = torch.cat([param.flatten() for param in model.parameters()]).tolist()
    assert ranks[0]["skip"]["weights"] == pytest.approx(weights, abs=1e-6)


def test_sigterm_to_one_rank_saves_after_the_step(ranks, folder):
    assert [results["sigterm"] for results in ranks] == [
        "SIGTERMException: 143",
        "SIGTERMException: 0",
    ]
    assert torch.load(folder / "sigterm/last.ckpt", weights_only=True)["global_step"] == 2


def test_ranks_with_unequal_validation_sets_stop_together(ranks, folder):
    assert all(results["uneven validation"].startswith("SIGTERM") for results in ranks)
    assert torch.load(folder / "uneven/last.ckpt", weights_only=True)["global_step"] == 4


def test_a_sharded_checkpoint_keeps_the_one_before_it(ranks, folder):
    steps = {
        path.name: torch.load(path / "meta.pt", weights_only=True)["global_step"]
        for path in (folder / "sharded").iterdir()
    }
    assert steps == {"previous.ckpt": 4, "last.ckpt": 8}


def test_knn_counts_each_of_201_images_once(ranks):
    expected = knn_accuracy(*POINTS[0], *POINTS[1], k=20, temperature=0.07)
    assert [results["knn"] for results in ranks] == pytest.approx([expected] * 2, abs=1e-6)


@pytest.mark.parametrize("when", ["after epochs", "validated"])
def test_monitors_measure_with_the_batch_norm_statistics_that_are_saved(ranks, when):
    spreads = [results["spread"][when] for results in ranks]
    assert [one["logged"] for one in spreads] == pytest.approx([spreads[0]["own"]] * 2, abs=1e-6)


def test_monitors_leave_each_rank_its_batch_norm_statistics(ranks):
    plain, monitored = (
        [results["spread"][when]["statistics"] for results in ranks]
        for when in ("unmonitored", "after epochs")
    )
    assert monitored == plain and plain[0] != plain[1]


def test_the_sharding_examples_in_the_manual_train(ranks):
    assert ranks[0]["manual"] == [[0.01] * 12] * 2


def test_rules_see_through_ddp(ranks):
    assert ranks[0]["names"][0] == ["0.weight", "3.weight"]


def test_fsdp1_is_an_error():
    model, runner = Regressor(OPTIMIZATION), trainer()
    # Lightning builds this strategy only on a GPU.
    runner._accelerator_connector.strategy = FSDPStrategy()
    model.trainer = runner
    with pytest.raises(ValueError, match=r"FSDP1.*flatten.*FSDP2"):
        model.configure_optimizers()


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_launchers_and_loader_workers_after_a_kernel_has_run(strategy):
    script = Path(__file__).with_name("after_a_kernel.py")
    if strategy == "ddp_fork" and not hasattr(os, "fork"):
        pytest.skip("no fork")
    assert "trained" in Forked(script, strategy).output().splitlines()


FORK_ON_A_RANK = """
import os, sys, torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
seen = []

def note(frame, event, result):
    if event == "return" and frame.f_code.co_name == "states_of_gloos_threads":
        seen.append(result)

sys.setprofile(note)
if os.fork() == 0:
    os._exit(0)
print(*set(seen[-1]))
"""


@pytest.mark.skipif(sys.platform != "linux" or sys.version_info >= (3, 11, 10), reason="no wait")
@pytest.mark.parametrize("is_fresh", [False, True])
def test_the_tests_own_ranks_fork_once_gloos_threads_sleep(is_fresh):
    output = python("-c", FORK_ON_A_RANK) if is_fresh else Forked("-c", FORK_ON_A_RANK).output()
    assert output.splitlines()[-1] == "S"
