"""The default path off the CPU: right, and in few launches."""

import numpy as np
import pytest
import torch

from tests.optimizer_cases import CASES, KERNEL_CASES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gpu")]
LAUNCHES = {"resnet50": 100, "vit_large_patch16_224": 180}


def test_mixing_devices_fails(gpu):
    with pytest.raises(RuntimeError, match="mixes the GPU with a CPU tensor"):
        gpu("mix_devices")


@pytest.mark.parametrize("case", CASES, ids=repr)
@pytest.mark.parametrize(
    ("model", "dtype", "grouped"),
    [("resnet50", torch.bfloat16, True), ("vit_large_patch16_224", torch.float32, False)],
    ids=["ResNet-50 in bfloat16 by rules", "ViT-L in one group"],
)
def test_a_step_takes_few_launches_and_no_wait(gpu, case, model, dtype, grouped):
    events = gpu("optimizer_step", case.name, model, dtype, grouped)
    assert 0 < events["launch"] <= LAUNCHES[model] and not events["wait"] + events["upload"]


@pytest.mark.parametrize("case", KERNEL_CASES, ids=repr)
def test_no_copy_of_the_weights_is_kept(gpu, case):
    assert gpu("bytes_kept_by_steps", case.name) < 0.01


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_agrees_with_the_reference(gpu, case):
    shapes = [(40, 33), (0, 3), (4, 3, 2, 2), (513,), (), (2, 2), (3, 3)]
    weights = [torch.randn(shape) for shape in shapes]
    weights[2] = weights[2].contiguous(memory_format=torch.channels_last)
    gradients = [[torch.randn(shape) * 10.0**step for shape in shapes] for step in range(3)]
    weights[-2].zero_()
    gradients[0][-1].zero_()
    reached = gpu("optimizer_steps", case.name, weights, gradients)
    for index, weight in enumerate(weights):
        expected, state = weight.double().numpy(), {}
        for step in gradients:
            expected = case.rule(expected, step[index].double().numpy(), state, **case.settings)
        np.testing.assert_allclose(reached[index], expected, rtol=1e-5, atol=1e-5)
