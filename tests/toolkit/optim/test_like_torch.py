"""The arguments that torch's optimizers take, and other libraries' state dicts."""

import copy
import io
from functools import partial

import pytest
import timm.optim
import torch
import torchvision
from torch import nn

from tests.modules import Regressor, loader, trainer
from tests.optimizer_cases import assert_same
from toolkit import Optimization, Refusal, Rule, param_groups
from toolkit.optim import LAMB, LARS, Adamax, LaProp, LARSWrapper, Muon

KINDS = [LARS, LAMB, LaProp, Adamax, Muon]


def weights():
    generator = torch.Generator().manual_seed(0)
    return [
        nn.Parameter(torch.randn(shape, generator=generator)) for shape in ((5, 4), (4, 3), (3,))
    ]


def stepped(make, sign=1, params=None, seed=1):
    params = params or weights()
    optimizer, generator = make(params), torch.Generator().manual_seed(seed)
    for _ in range(3):
        for param in params:
            param.grad = sign * torch.randn(param.shape, generator=generator)
        before = [param.grad.clone() for param in params]
        optimizer.step()
        if isinstance(optimizer, tuple(KINDS)):
            assert all(map(torch.equal, before, (param.grad for param in params)))
    return params


@pytest.mark.parametrize("backend", ["auto", "foreach"])
@pytest.mark.parametrize("kind", KINDS)
def test_maximize_is_descent_on_the_negated_gradient(kind, backend):
    make = partial(kind, lr=0.1, weight_decay=0.1, backend=backend)
    expected = stepped(make, sign=-1)
    assert_same(stepped(partial(make, maximize=True)), expected)
    assert_same(stepped(lambda params: make([{"params": params, "maximize": True}])), expected)
    assert "maximize" not in make(weights()).param_groups[0]


def test_the_wrapper_follows_its_optimizers_maximize():
    def make(params, **more):
        return LARSWrapper(torch.optim.SGD(params, 0.1, 0.9, weight_decay=0.1, **more), eta=0.1)

    assert_same(stepped(partial(make, maximize=True)), stepped(make, sign=-1))


@pytest.mark.parametrize("kind", KINDS)
def test_foreach_changes_no_result_and_may_not_contradict_the_backend(kind):
    expected = stepped(partial(kind, lr=0.1, backend="foreach"))
    assert_same(stepped(partial(kind, lr=0.1, foreach=True)), expected)
    assert_same(stepped(partial(kind, lr=0.1, foreach=False)), expected, 1e-5)
    for foreach, backend in ((True, "fused"), (False, "foreach")):
        with pytest.raises(ValueError, match="contradicts"):
            kind(weights(), lr=0.1, foreach=foreach, backend=backend)


@pytest.mark.parametrize("backend", ["auto", "foreach"])
@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_betas_and_the_lr_may_be_tensors(kind, shape, backend):
    lr, *betas = (torch.full(shape, value) for value in (0.125, 0.5, 0.75))
    expected = stepped(partial(kind, lr=0.125, betas=(0.5, 0.75), backend=backend))
    assert_same(stepped(partial(kind, lr=lr, betas=tuple(betas), backend=backend)), expected)
    with pytest.raises(ValueError, match="one element"):
        kind(weights(), betas=(torch.zeros(2), 0.9))


@pytest.mark.parametrize("kind", KINDS)
def test_the_lr_may_be_in_each_group_only(kind):
    in_groups = stepped(lambda params: kind([{"params": [p], "lr": 0.1} for p in params]))
    assert_same(in_groups, stepped(partial(kind, lr=0.1)), 1e-6)


def test_what_cannot_be_done_is_an_error_that_names_it(monkeypatch):
    with pytest.raises(ValueError, match="no lr"):
        LARS(weights())
    with pytest.raises(ValueError, match="different number of parameter groups"):
        LAMB([{"params": [p]} for p in weights()]).load_state_dict(LAMB(weights()).state_dict())
    param = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    param.grad = torch.ones_like(param)
    with pytest.raises(Refusal, match="complex weights"):
        LAMB([param]).step()
    for name in ("is_initialized", "is_current_stream_capturing"):  # stands in for a capture
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        LAMB(weights()).step()


@pytest.mark.parametrize("decays", [(0.1, 0), (0, 0.1)])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (partial(timm.optim.Lars, momentum=0.9, trust_coeff=0.02), LARS),
        (partial(timm.optim.Lars, momentum=0.9, trust_clip=True), LARS),
        (partial(timm.optim.Lars, momentum=0.9, always_adapt=True), LARS),
        (partial(timm.optim.Lamb, max_grad_norm=None), LAMB),
        (timm.optim.LaProp, LaProp),
    ],
)
def test_timms_state_dict_gives_timms_next_steps(theirs, ours, decays):
    def groups(params):
        parts = zip((params[:1], params[1:]), decays, strict=True)
        return [{"params": some, "weight_decay": decay} for some, decay in parts]

    old = theirs(groups(params := weights()), lr=0.1)
    stepped(lambda _: old, params=params)
    new = ours(groups(copies := copy.deepcopy(params)), lr=1)
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    stepped(lambda _: old, params=params, seed=2)
    assert_same(stepped(lambda _: new, params=copies, seed=2), params, 1e-5)


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [
        (timm.optim.Lamb, LAMB, "max_grad_norm=1.0"),
        (partial(timm.optim.Lamb, max_grad_norm=None, caution=True), LAMB, "caution"),
        (partial(timm.optim.Lamb, bias_correction=False), LAMB, "bias_correction=False"),
        (partial(timm.optim.Lars, dampening=0.1), LARS, "dampening=0.1"),
    ],
)
def test_a_setting_of_theirs_that_we_lack_is_an_error(theirs, ours, cause):
    with pytest.raises(ValueError, match=cause):
        ours(weights(), lr=0.1).load_state_dict(theirs(weights(), lr=0.1).state_dict())


def mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 6))


@pytest.mark.parametrize(
    ("make", "head"),
    [
        (mlp, "2.weight"),
        (lambda: torchvision.models.resnet18(num_classes=3), "fc.weight"),
        (lambda: torchvision.models.squeezenet1_1(num_classes=3), "classifier.1.weight"),
        (lambda: timm.create_model("test_resnet", num_classes=3), "fc.weight"),
        (lambda: timm.create_model("test_vit", num_classes=0), None),
        (lambda: nn.Sequential(mlp(), mlp()), None),
        (lambda: nn.Linear(3, 4), None),
    ],
)
def test_a_models_head_takes_adamws_step(make, head):
    optimizer = Muon(param_groups(model := make()))
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    matrices = [(name, param) for name, param in model.named_parameters() if param.ndim in (2, 4)]
    with_adamw = [name for name, param in matrices if "exp_avg" in optimizer.state[param]]
    assert with_adamw == ([head] if head else [])
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    (again := Muon(param_groups(model))).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert all(again.state[p].keys() == optimizer.state[p].keys() for p in model.parameters())


def test_the_table_names_the_matrices_that_take_adamws_step(capsys):
    for rules, expected in (
        ([], "net.2.weight, groups"),
        ([Rule("net.2.*", adapt=True)], "groups"),
    ):
        (model := Regressor(Optimization(Muon, rules=rules))).net = mlp()
        trainer(max_steps=1).fit(model, loader())
        assert f"AdamW's step: {expected} that" in capsys.readouterr().out


def test_marked_parameters_and_swins_keywords_are_excluded():
    model = nn.ModuleDict({"cpb_mlp": nn.Linear(2, 2), "mixer": mlp()})
    model.mixer[0].weight._no_weight_decay = True
    model.no_weight_decay_keywords = lambda: {"cpb"}
    groups = {group["name"]: group for group in param_groups(model)}
    assert groups["decay"]["param_names"] == ["mixer.2.weight"]
    assert groups["no_decay_marked"]["param_names"] == ["cpb_mlp.weight", "mixer.0.weight"]
    assert groups["no_decay_marked"]["weight_decay"] == 0
    assert len(param_groups(model, exclude_marked=False)[0]["params"]) == 3
