import csv
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.modules import Regressor, fit, loader, trainer
from tests.optimizer_cases import KERNEL_CASES
from toolkit import Optimization
from toolkit.callbacks import TrustRatioMonitor


@pytest.mark.parametrize("backend", ["fused", "foreach"])
@pytest.mark.parametrize("case", KERNEL_CASES, ids=repr)
def test_logs_what_the_step_applied(case, backend):
    optimization = Optimization(partial(case, backend=backend))
    loggers = [CSVLogger(".", name="", version=""), TensorBoardLogger(".", name="", version="")]
    fit(optimization, max_steps=4, callbacks=[TrustRatioMonitor(3)], logger=loggers)
    rows = list(csv.DictReader(Path("metrics.csv").read_text().splitlines()))
    assert [row["step"] for row in rows] == ["0", "3"]

    model, state = Regressor(optimization), {}
    model.training_step(next(iter(loader()))).backward()
    weight, grad = (x.detach().double() for x in (model.net[0].weight, model.net[0].weight.grad))
    after = torch.from_numpy(case.rule(weight.numpy(), grad.numpy(), state, **case.settings))
    expected = {"weight_norm": weight.norm().item(), "update_norm": (after - weight).norm().item()}
    expected["grad_norm"] = grad.norm().item()
    whole = torch.cat([param.grad.flatten() for param in model.parameters()]).norm().item()
    assert float(rows[0]["grad_norm"]) == pytest.approx(whole, rel=1e-5)
    if "ratio" in state:
        expected["trust_ratio"] = state["ratio"]
        assert float(rows[0]["trust_ratio/net.0.bias"]) == 1
    logged = {key.split("/")[0]: float(v) for key, v in rows[0].items() if "net.0.weight" in key}
    assert logged == pytest.approx(expected, rel=1e-4)
    assert len(EventAccumulator(".").Reload().Scalars("update_norm/net.0.weight")) == 2


def test_frozen_parameters_are_left_out():
    model = Regressor(Optimization(partial(torch.optim.SGD, lr=0.1)))
    model.net[0].requires_grad_(False)
    logger = CSVLogger(".", name="", version="")
    trainer(max_steps=1, callbacks=[TrustRatioMonitor(1)], logger=logger).fit(model, loader())
    header = Path("metrics.csv").read_text().splitlines()[0]
    assert "update_norm/net.3.weight" in header and "net.0" not in header
