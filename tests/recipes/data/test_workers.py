import multiprocessing
import subprocess
import sys

import pytest
import torch
from lightning.pytorch import Callback

from tests.images import run, tiny

pytestmark = pytest.mark.usefixtures("no_report")
STREAMED = ["--data.storage=stream", "--data.num_workers=1"]


class Workers(Callback):
    """After each validation: notes the workers, and signals them from outside, as a scheduler."""

    def __init__(self):
        self.others, self.seen = set(multiprocessing.active_children()), []

    def on_validation_end(self, *_):
        self.seen.append({p.pid for p in set(multiprocessing.active_children()) - self.others})
        for name in ("TERM", "USR1"):
            subprocess.run(
                ["sh", "-c", f'kill -{name} "$@"', "-", *map(str, self.seen[-1])], check=True
            )


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1, 1.0])
def test_only_trainings_workers_stay_whatever_others_send_them(limit, images):
    more = ["--trainer.max_epochs=3", "--trainer.check_val_every_n_epoch=1"]
    more.append(f"--trainer.limit_val_batches={limit}")
    run(tiny(images, *STREAMED, *more), workers := Workers())
    assert workers.seen == [workers.seen[0]] * 3 and len(workers.seen[0]) == 1
    assert set(multiprocessing.active_children()) <= workers.others


@pytest.mark.slow
def test_a_full_dev_shm_slows_the_run_but_changes_nothing(images):
    mount = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    with_little = ["unshare", "-rm", "sh", "-c", mount, "-"]
    if sys.platform != "linux" or subprocess.run([*with_little, "true"]).returncode:
        pytest.skip("cannot make a private /dev/shm")
    arguments = tiny(images, *STREAMED, "--data.image_size=160", "--pixel_baseline=false")
    command = [*with_little, sys.executable, "-m", "recipes.cli", "fit", *arguments, "--run_dir=a"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "/dev/shm) is full" in done.stderr, done.stderr
    saved = torch.load("a/last.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(saved, run(arguments).model.state_dict(), atol=1e-4, rtol=1e-3)
