"""What is particular to Muon. test_behaviour has what it shares with the others."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

from tests.modules import Regressor, SaveAt, loader, trainer
from tests.optimizer_cases import MUON, assert_same, parameters, take_steps
from tests.reference import optimizers as reference
from toolkit import Optimization, Rule, WarmupCosine, param_groups
from toolkit.callbacks import NonFiniteGuard, TrustRatioMonitor
from toolkit.optim import LAMB, Muon
from toolkit.optim.engine import products

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
on_each_device = pytest.mark.parametrize("device", DEVICES)
# Twins that share a stack; wide, tall and near square; a convolution; and what AdamW takes.
SHAPES = [(6, 20), (6, 20), (20, 6), (7, 8), (8, 7), (6, 5, 2, 2), (1, 1, 9), (5,), (), (0, 3)]


@on_each_device
@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "steps": 1}, {"steps": 12}])
def test_equals_the_equations(device, settings):
    params = parameters(*SHAPES, (4, 3, 2, 2), (9, 4), dtype=torch.float64, device=device)
    params[-2].data = params[-2].data.contiguous(memory_format=torch.channels_last)
    params[-1].data = params[-1].data.T.contiguous().T
    settings = MUON.settings | {"precision": "auto"} | settings
    expected, states = [p.detach().cpu().numpy().copy() for p in params], [{} for _ in params]
    optimizer = Muon(params, **settings)
    for seed in range(4):
        take_steps(optimizer, params, [seed])
        for index, param in enumerate(params):
            gradient = param.grad.cpu().numpy()
            expected[index] = reference.muon(expected[index], gradient, states[index], **settings)
    for param, weights in zip(params, expected, strict=True):
        np.testing.assert_allclose(param.detach().cpu(), weights, rtol=0, atol=1e-11)


def update_of(factory, gradient):
    param = nn.Parameter(torch.zeros_like(gradient))
    param.grad = gradient.clone()
    factory([param], lr=5 / max(gradient.shape) ** 0.5, weight_decay=0).step()
    return -param.detach().cpu().double().numpy()


def with_spectrum(shape, values):
    left, right = (torch.linalg.qr(torch.randn(side, len(values)))[0] for side in shape)
    return (left * values) @ right.T


SPECTRA = {
    "flat": torch.linspace(1, 0.5, 64),
    "six decades": torch.logspace(0, -6, 64),
    "one spike": torch.cat([torch.ones(1), torch.full([63], 0.003)]),
}


@on_each_device
@pytest.mark.parametrize("shape", [(64, 576), (256, 64), (64, 64)])
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(
    ("precision", "bound"), [("float32", 1e-3), ("float16", 0.05), ("bfloat16", 0.3)]
)
def test_the_error_of_each_precision(device, shape, spectrum, precision, bound):
    gradient = with_spectrum(shape, SPECTRA[spectrum])
    exact = reference.orthogonalised(gradient.double().numpy())
    update = update_of(partial(Muon, precision=precision), gradient.to(device))
    assert reference.norm(update - exact) < bound * reference.norm(exact)


def test_auto_takes_the_precision_that_suits_the_processor(muon_precision):
    gradient = with_spectrum((64, 96), SPECTRA["flat"])
    updates = {
        name: update_of(partial(Muon, precision=name), gradient)
        for name in ("auto", "float32", "bfloat16")
    }
    same = {name for name, update in updates.items() if np.array_equal(update, updates["auto"])}
    assert same == {"auto", muon_precision}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("shape", [(500, 900), (1000, 512), (530, 530)])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-3), (torch.float64, 1e-10)])
def test_matrices_large_enough_to_be_multiplied_in_bands(count, shape, dtype, bound):
    gradient = with_spectrum(shape, torch.logspace(0, -6, min(shape))).to(dtype)
    exact = reference.orthogonalised(gradient.double().numpy())
    precision = "auto" if dtype is torch.float64 else "float32"

    def muon(params, **settings):
        twins = [torch.zeros(shape, dtype=dtype) for _ in range(count - 1)]
        for twin in twins:
            twin.grad = gradient.flip(0)
        return Muon([*twins, *params], precision=precision, **settings)

    update = update_of(muon, gradient)
    assert reference.norm(update - exact) < bound * reference.norm(exact)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("weights", [None, (-4.775, 2.0315)])
def test_a_triangle_in_16_bits_gives_the_whole_product(count, weights, monkeypatch):
    monkeypatch.setattr(products, "_MIN_TERMS_IN_16_BITS", 300)  # as a CPU may emulate these
    monkeypatch.setattr(products, "_MIN_BANDED", 0)
    square = torch.randn(count, 300, 300)
    left = ((square + square.mT) / 30).bfloat16()
    b, c = weights or (0, 1)
    exact = b * left.double() + c * left.double() @ left.double()
    with torch.profiler.profile() as profile:
        result = products.symmetric_product(left, left, weights)
    calls = {event.key: event.count for event in profile.key_averages()}
    assert calls["aten::addmm" if count == 1 else "aten::baddbmm"] == 3
    torch.testing.assert_close(result.double(), exact, rtol=2**-7, atol=2**-7)


@on_each_device
@pytest.mark.parametrize("precision", ["auto", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("scale", [0, 1e-4, 1e30])
def test_a_gradient_of_rank_one_and_any_size_gives_a_bounded_step(device, precision, scale):
    gradient = scale * with_spectrum((48, 400), torch.ones(1)).to(device)
    largest = np.linalg.norm(update_of(partial(Muon, precision=precision, steps=9), gradient), 2)
    assert 0.6 < largest < 1.3 if scale else largest == 0


@on_each_device
def test_a_nan_gradient_reaches_the_weights(device):
    assert np.isnan(update_of(Muon, torch.tensor([[1, torch.nan], [1, 1]], device=device))).all()


def test_equals_torchs_on_matrices_and_adamw_on_the_rest():
    ours, theirs = (parameters((30, 80), (40, 40), (9,), (4, 4)) for _ in range(2))
    settings = {"lr": 0.01, "weight_decay": 0.3}
    groups = [{"params": ours[:3]}, {"params": ours[3:], "adapt": False}]
    optimizer = Muon(groups, **settings)
    peers = [
        torch.optim.Muon(theirs[:2], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[2:], **settings),
    ]
    for seed in range(3):
        take_steps(optimizer, ours, [seed])
        take_steps(peers[0], theirs, [seed])
        peers[1].step()
    assert_same(ours[:2], theirs[:2], 6e-4)  # of steps near 6e-3; torch iterates in bfloat16
    assert_same(ours[2:], theirs[2:], 1e-6)


def test_torchs_state_loads_only_under_the_same_scaling():
    params = parameters((5, 7))
    for scaling in ("match_rms_adamw", None):
        take_steps(theirs := torch.optim.Muon(params, adjust_lr_fn=scaling), params, [0])
        if scaling:
            (ours := Muon(params)).load_state_dict(theirs.state_dict())
            assert_same(ours.state.values(), theirs.state.values())
        else:
            with pytest.raises(ValueError, match="adjust_lr_fn=None"):
                Muon(params).load_state_dict(theirs.state_dict())


def test_the_mixin_takes_over_from_torchs_in_the_middle_of_a_run():
    class Plain(LightningModule):
        training_step, forward = Regressor.training_step, Regressor.forward

        def configure_optimizers(self):
            return torch.optim.Muon(self.parameters(), lr=0.01, adjust_lr_fn="match_rms_adamw")

    plain, ours = Plain(), Regressor(Optimization(partial(Muon, lr=0.01, weight_decay=0.1)))
    plain.net, ours.net = nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False)
    trainer(max_epochs=2, callbacks=[SaveAt(4)]).fit(plain, loader())
    trainer(max_epochs=2).fit(ours, loader(), ckpt_path="4.ckpt")
    assert_same(ours.parameters(), plain.parameters(), 1e-3)


def test_autocast_does_not_reach_the_iteration():
    gradient, muon = torch.randn(8, 30), partial(Muon, precision="float32")
    with torch.autocast("cpu"):
        inside = update_of(muon, gradient)
    assert (inside == update_of(muon, gradient)).all()


def test_embedding_tables_take_adamws_step_unless_a_rule_says_otherwise():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4, bias=False), nn.Linear(4, 9, False))
    model[2].weight = model[0].weight

    def state_of_the_table(optimizer):
        take_steps(optimizer, params := optimizer.param_groups[0]["params"], [0])
        assert "momentum_buffer" in optimizer.state[params[1]]
        return set(optimizer.state[params[0]])

    by_rules = Muon(param_groups(model))
    for optimizer in (copy.deepcopy(by_rules), by_rules):
        assert state_of_the_table(optimizer) == {"step", "exp_avg", "exp_avg_sq"}
    assert state_of_the_table(Muon(model.parameters())) == {"momentum_buffer"}
    take_steps(lamb := LAMB(param_groups(model)), list(model.parameters()), [0])
    assert lamb.trust_ratios()[model[0].weight] != 1
    asked = param_groups(model, [Rule(nn.Embedding, adapt=True)])
    assert state_of_the_table(Muon(asked)) == {"momentum_buffer"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_follow_float32_ones_through_steps_too_small_to_round(dtype):
    half = parameters((6, 20), (5,), dtype=dtype)
    full = [nn.Parameter(param.detach().float()) for param in half]
    optimizers = [MUON(params, lr=1e-4) for params in (half, full)]
    for seed in range(20):
        take_steps(optimizers[0], half, [seed])
        for wide, narrow in zip(full, half, strict=True):
            wide.grad = narrow.grad.float()
        optimizers[1].step()
    assert_same([p + optimizers[0].state[p]["compensation"] for p in half], full, 1e-5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"steps": 0}, "steps"),
        ({"steps": 2.5}, "steps"),
        ({"momentum": 1}, "momentum"),
        ({"precision": "half"}, "precision"),
        ({"use_muon": False}, "by `adapt`"),
        ({"ns_steps": 3}, "ns_steps"),
    ],
)
def test_bad_settings_are_errors(settings, cause):
    with pytest.raises(ValueError, match=cause):
        Muon([{"params": parameters(), **settings}])


def test_a_change_of_step_and_a_fused_backend_are_errors():
    take_steps(optimizer := Muon(params := parameters()), params, [0])
    optimizer.param_groups[0]["adapt"] = False
    with pytest.raises(ValueError, match="cannot change between"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="no kernel"):
        Muon(params, backend="fused").step()


def test_with_the_mixin_and_the_monitors_across_a_resume():
    def fit(*rules, **resume):
        muon = partial(Muon, lr=0.02, weight_decay=0.1)
        model = Regressor(Optimization(muon, WarmupCosine(warmup_steps=2), rules=rules))
        callbacks = [SaveAt(4), NonFiniteGuard(), TrustRatioMonitor(1)]
        runner = trainer(max_epochs=2, callbacks=callbacks, logger=True)
        runner.fit(model, loader(), **resume)
        return model

    unbroken = fit()
    assert_same(fit(ckpt_path="4.ckpt").parameters(), unbroken.parameters())
    assert unbroken.training_step(next(iter(loader()))) < Regressor(None).training_step(
        next(iter(loader()))
    )
    with pytest.raises(ValueError, match="adapt"):
        fit(Rule("net.0.weight", adapt=False), ckpt_path="4.ckpt")
