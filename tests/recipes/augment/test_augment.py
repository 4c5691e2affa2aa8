"""Each operation, and the distribution of its parameters, against torchvision."""

import pytest
import torch
from torchvision.transforms import ColorJitter, InterpolationMode, RandomResizedCrop
from torchvision.transforms.v2 import functional as tv

from recipes.augment import MEAN, STD, Augment, spatial, view
from recipes.encoder import Inputs

TOLERANCE = 1e-4  # of the range from 0 to 1
ADJUST = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue)


def shapes(count, height, width):
    return torch.tensor([[height, width]] * count, dtype=torch.float32)


def pictures(count, height=32, width=32):
    images = torch.randint(256, (count, 3, height, width), dtype=torch.uint8)
    images[:, :, :4] = images[:, :1, :4]  # greys, which have no hue
    images[:, 1, 4:8] = images[:, 2, 4:8]
    return images


def by_torchvision(image, box, draws, size, interpolation):
    box, mode = (
        box.long().tolist(),
        InterpolationMode(interpolation.replace("nearest", "nearest-exact")),
    )
    image = tv.resized_crop(image / 255, *box, [size, size], mode, antialias=True).clamp(0, 1)
    if draws.flip:
        image = tv.horizontal_flip(image)
    if draws.vertical_flip:
        image = tv.vertical_flip(image)
    image = tv.rotate(image, 90 * draws.quarters.item())
    if draws.degrees:
        mirrored = tv.pad(image, [size // 2], padding_mode="symmetric")
        image = tv.center_crop(tv.rotate(mirrored, draws.degrees.item(), mode), [size, size])
    for step in draws.order.tolist() if draws.jitter else ():
        image = ADJUST[step](image.clamp(0, 1), draws.factors[step].item())
    if draws.grey:
        image = tv.rgb_to_grayscale(image, 3)
    if draws.blur:
        image = tv.gaussian_blur(image, [13, 13], [draws.sigma.item()] * 2)
    return tv.solarize(image, 0.5) if draws.solarize else image


OFF = {"flip": 0, "jitter_probability": 0, "grey": 0}


@pytest.mark.parametrize("shape", [(32, 32, 32), (50, 37, 12), (9, 60, 24), (150, 150, 128)])
@pytest.mark.parametrize(
    "settings",
    [
        OFF,
        OFF | {"flip": 1},
        OFF | {"flip": 0.5, "interpolation": "bicubic"},
        *(
            OFF | {"jitter_probability": 1, "jitter": tuple(0.5 * torch.eye(4)[i].numpy())}
            for i in range(4)
        ),
        OFF | {"flip": 0.5, "vertical_flip": 0.5, "quarter_turns": 0.7},
        OFF | {"rotation": 180},
        OFF | {"grey": 1},
        OFF | {"blur": 1},
        OFF | {"solarize": 1},
        {"jitter": (0.8, 0.8, 0.8, 0.2), "blur": 0.5, "solarize": 0.2},
    ],
)
def test_matches_torchvision_for_the_same_draws(shape, settings):
    height, width, size = shape
    images, augment = pictures(24, height, width), Augment(size, **settings)
    torch.manual_seed(1)
    ours = augment(images) * torch.tensor(STD).view(3, 1, 1) + torch.tensor(MEAN).view(3, 1, 1)
    torch.manual_seed(1)
    draws, boxes = (
        augment.draw(24),
        spatial.draw_boxes(shapes(24, height, width), augment.crop_scale),
    )
    for index, image in enumerate(images):
        own = view.Draws(*(choice[index] for choice in draws))
        expected = by_torchvision(image, boxes[index], own, size, augment.interpolation)
        torch.testing.assert_close(ours[index], expected, atol=TOLERANCE, rtol=0)


def unnormalised(channels):
    return Inputs(channels, None, (0.0,) * channels, (1.0,) * channels)


@pytest.mark.parametrize("cropped", [False, True])
def test_nearest_invents_no_values(cropped):
    images = torch.randint(3, (16, 2, 41, 41)) / 2
    before, augment = images.clone(), Augment(41, interpolation="nearest", rotation=30, **OFF)
    assert augment(images, cropped=cropped, inputs=unnormalised(2)).unique().tolist() == [0, 0.5, 1]
    whole = Augment(15, crop_scale=(1, 1), interpolation="nearest", **OFF)
    expected = tv.resize(images, [15, 15], InterpolationMode.NEAREST_EXACT)
    assert torch.equal(whole(images, inputs=unnormalised(2)), expected) and images.equal(before)


def on_bands(image, draws):
    """As docs/images.md states it."""
    for step in draws.order.tolist() if draws.jitter else ():
        factor = draws.factors[step].item()
        if step == 3:
            whole, part = divmod(3 * factor, 1)
            image = torch.lerp(image.roll(int(whole), 0), image.roll(int(whole) + 1, 0), part)
        else:
            other = (0, image.mean(dim=(1, 2), keepdim=True), image.mean(dim=0))[step]
            image = (factor * image + (1 - factor) * other).clamp(0, 1)
    image = image.mean(dim=0).expand_as(image) if draws.grey else image
    return image.where(image < 0.5, 1 - image) if draws.solarize else image


@pytest.mark.parametrize("channels", [1, 2, 4, 13, 32])
def test_colour_operations_on_other_channels(channels):
    images = torch.rand(24, channels, 8, 8) * torch.rand(24, channels, 1, 1)
    augment = Augment(flip=0, jitter=(0.5, 0.5, 0.5, 0.5), solarize=0.3)
    torch.manual_seed(1)
    ours = augment(images, cropped=True, inputs=unnormalised(channels))
    torch.manual_seed(1)
    draws = map(view.Draws._make, zip(*augment.draw(24), strict=True))
    torch.testing.assert_close(ours, torch.stack(list(map(on_bands, images, draws))))


def test_turns_are_evenly_drawn():
    draws = Augment(vertical_flip=0.3, quarter_turns=0.8, rotation=40).draw(3000)
    assert (draws.quarters.bincount() / 3000).tolist() == pytest.approx(
        [0.4, 0.2, 0.2, 0.2], abs=0.03
    )
    assert draws.vertical_flip.float().mean() == pytest.approx(0.3, abs=0.03)
    assert_same_distribution(draws.degrees[:, None], torch.linspace(-40, 40, 3000)[:, None])


def test_floats_of_another_scale_are_errors():
    with pytest.raises(ValueError, match="within 0 to 1"):
        Augment()(pictures(2).float())


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test on each column, at a level of 1 in 10,000."""
    for a, b in zip(ours.T.float(), theirs.T.float(), strict=True):
        points = torch.cat([a, b])
        cdfs = [torch.searchsorted(x.sort().values, points, right=True) / len(x) for x in (a, b)]
        assert (cdfs[0] - cdfs[1]).abs().max() < 2.23 * (2 / len(a)) ** 0.5


@pytest.mark.parametrize(("frame", "scale"), [((32, 32), (0.08, 1.0)), ((20, 90), (0.3, 1.0))])
def test_boxes_are_distributed_as_torchvisions(frame, scale):
    image = torch.empty(3, *frame)
    theirs = [RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3)) for _ in range(3000)]
    assert_same_distribution(spatial.draw_boxes(shapes(3000, *frame), scale), torch.tensor(theirs))


def test_other_draws_are_distributed_as_torchvisions():
    strengths = (1.3, 0.4, 0.2, 0.1)
    draws, peer = (
        Augment(jitter=strengths, blur=0.3, solarize=0.1).draw(3000),
        ColorJitter(*strengths),
    )
    ranges = (peer.brightness, peer.contrast, peer.saturation, peer.hue)
    theirs = [[*order, *rest] for order, *rest in (peer.get_params(*ranges) for _ in range(3000))]
    assert_same_distribution(torch.cat([draws.order, draws.factors], dim=1), torch.tensor(theirs))
    assert_same_distribution(draws.sigma[:, None], torch.linspace(0.1, 2, 3000)[:, None])
    rates = [
        x.float().mean() for x in (draws.flip, draws.jitter, draws.grey, draws.blur, draws.solarize)
    ]
    assert rates == pytest.approx([0.5, 0.8, 0.2, 0.3, 0.1], abs=0.03)


def test_each_image_has_its_own_draws_and_the_input_stays():
    images = pictures(1).repeat(16, 1, 1, 1)
    views = Augment(16)(images)
    assert len(views.flatten(1).unique(dim=0)) == 16 and (images == images[0]).all()


def test_nothing_waits_for_the_device(monkeypatch):
    """Meta tensors have no values to wait for, and no autocast either."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())
    images = torch.empty(16, 3, 32, 32, dtype=torch.uint8, device="meta")
    assert Augment(24, blur=0.5, solarize=0.5)(images).shape == (16, 3, 24, 24)


@pytest.mark.parametrize(
    "settings",
    [
        {"rotation": 181},
        {"quarter_turns": 2},
        {"blur": 2},
        {"crop_scale": (0.9, 0.1)},
        {"jitter": (0, 0, 0, 1)},
        {"interpolation": "cubic"},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Augment(32, **settings)
