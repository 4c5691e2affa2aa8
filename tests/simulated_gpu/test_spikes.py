import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gpu")]


def test_the_guard_decides_as_on_the_cpu_and_keeps_its_copies_off_the_gpu(gpu):
    on_gpu, on_cpu = gpu("guarded"), gpu("guarded", on_the_gpu=False)
    assert on_gpu["actions"] == on_cpu["actions"] and on_gpu["actions"][-1] == (54, "rollback")
    torch.testing.assert_close(on_gpu["weight"], on_cpu["weight"], atol=1e-4, rtol=1e-4)
    assert on_gpu["kept on"] == {"cpu"}
    assert set(on_gpu["syncs"][16:26]) == {1}
