import pytest
import torch

from recipes.methods import barlow, byol, dino, lejepa, mae, mocov3, parts, simclr, vicreg
from tests.reference import losses

generator = torch.Generator().manual_seed(0)
A, B, C = 0.7 * torch.randn(3, 9, 5, generator=generator, dtype=torch.float64)
CASES = {
    "simclr": (
        lambda a, b, temperature: simclr.nt_xent_loss(a, b, temperature=temperature),
        losses.nt_xent,
        (A, B, 0.2),
    ),
    "simclr, four views": (
        lambda views, temperature: simclr.nt_xent_loss(*views, temperature=temperature),
        losses.multi_crop_nt_xent,
        (torch.stack([A, B, C, A + C]), 0.2),
    ),
    "byol": (byol.byol_loss, losses.byol, (A, B)),
    "mocov3": (mocov3.contrastive_loss, losses.moco, (A, B, 0.2)),
    "barlow": (barlow.barlow_loss, losses.barlow, (A, B, 0.05)),
    "vicreg": (vicreg.vicreg_loss, losses.vicreg, (A, B, (25, 20, 1))),
    "dino": (
        dino.dino_loss,
        losses.dino,
        (torch.stack([A, B, C]), torch.stack([C, A]), B[0], 0.1, 0.07),
    ),
    "lejepa": (
        lejepa.lejepa_loss,
        losses.lejepa,
        (torch.stack([A, B, C]), [True, False, True], torch.nn.functional.normalize(C[:4]), 0.3),
    ),
    "mae": (mae.reconstruction_loss, losses.mae, (A.view(3, 3, 5), B.view(3, 3, 5), True)),
    "mae, raw": (mae.reconstruction_loss, losses.mae, (A.view(3, 3, 5), B.view(3, 3, 5), False)),
    "supervised": (parts.classification_loss, losses.cross_entropy, (A, torch.arange(9) % 5 - 1)),
}


def on_floats(change, arguments):
    return [change(x) if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]


@pytest.mark.parametrize("name", CASES)
def test_equals_the_reference(name):
    loss, reference, arguments = CASES[name]
    expected = reference(*(x.numpy() if torch.is_tensor(x) else x for x in arguments))
    assert loss(*arguments).item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_is_computed_in_float32_under_autocast(name):
    loss, _, arguments = CASES[name]
    half = on_floats(torch.Tensor.bfloat16, arguments)
    with torch.autocast("cpu", torch.bfloat16):
        value = loss(*half)
    assert value.dtype == torch.float32 and value == loss(*on_floats(torch.Tensor.float, half))
