"""A user's own optimizer, with only a foreach rule."""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy

from tests.documents import run_examples
from tests.modules import Regressor, SaveAt, fit, trainer
from tests.optimizer_cases import assert_same, parameters, take_steps
from toolkit import Optimization, Refusal, Rule, WarmupCosine
from toolkit.callbacks import TrustRatioMonitor
from toolkit.optim import LARS, MultiTensorOptimizer, Traits, master_weights, widened


class Annealed(MultiTensorOptimizer):
    _counters = {"step": 0}

    def __init__(self, params, lr=0.01, power=1, **backend):
        super().__init__(params, {"lr": lr, "power": power}, **backend)

    def _foreach(self, batch):
        sizes = [batch.group["lr"] / step ** batch.group["power"] for step in batch.scalars]
        with master_weights(batch) as weights:
            torch._foreach_sub_(weights, torch._foreach_mul(widened(batch, batch.grads), sizes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_manuals_example_follows_its_equation(dtype):
    params, expected = parameters(dtype=dtype), [p.double() for p in parameters(dtype=dtype)]
    optimizer, momenta = run_examples("docs/optimizers.md")["Normalised"](params, lr=0.5), [0] * 3
    for seed in range(3):
        take_steps(optimizer, params, [seed])
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        momenta = [0.9 * m + 0.1 * p.grad.double() for m, p in zip(momenta, params, strict=True)]
        expected = [w - 0.5 * m / m.norm() for w, m in zip(expected, momenta, strict=True)]
    whole = [p.double() + optimizer.state[p].get("compensation", 0) for p in params]
    assert_same(whole, expected, 1e-6)


def test_it_trains_and_resumes_under_the_mixin():
    optimization = Optimization(
        Annealed, WarmupCosine(), rules=[Rule("net.0.*", options={"power": 0})]
    )
    unbroken, _ = fit(optimization, max_epochs=2, callbacks=[SaveAt(4), TrustRatioMonitor(1)])
    resumed, _ = fit(optimization, max_epochs=2, ckpt_path="4.ckpt")
    assert_same(resumed.parameters(), unbroken.parameters())
    assert not torch.equal(unbroken.net[3].weight, Regressor(optimization).net[3].weight)


def test_a_replaced_rule_is_not_passed_over_for_the_parents_kernel():
    class Still(LARS):
        def _foreach(self, batch):
            pass

    take_steps(Still(params := parameters(), lr=1), params, [0])
    assert_same(params, parameters())
    with pytest.raises(Refusal, match="has no kernel"):
        take_steps(Still(params, lr=1, backend="fused"), params, [0])


def test_its_traits_are_heeded():
    class Declaring(Annealed):
        traits = Traits(adapts=True, whole_tensors=True, fixed=("power",))

    fit(Optimization(Declaring, rules=[Rule("*", adapt=True)]), max_steps=1, callbacks=[SaveAt(1)])
    with pytest.raises(Refusal, match=r"power 2.*power 1"):
        fit(Optimization(partial(Declaring, power=2)), max_steps=2, ckpt_path="1.ckpt")
    model = Regressor(Optimization(Declaring))
    model.trainer = trainer()
    model.trainer._accelerator_connector.strategy = FSDPStrategy()  # built only on a GPU
    with pytest.raises(Refusal, match="FSDP1"):
        model.configure_optimizers()
