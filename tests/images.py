"""Small folders of images, and recipes that train on them in a moment."""

import os
import zlib
from importlib.resources import files
from pathlib import Path

import numpy as np
import tifffile
import torch
from lightning.pytorch import Callback
from PIL import Image

from recipes.data.cache import records
from recipes.data.loaders.thumbnails import DIGEST
from recipes.data.sources import open_source
from recipes.data.splits.near_copies import THUMBNAIL
from recipes.data.splitter import Splitter
from recipes.encoder.backbones import Architecture
from recipes.fit import as_arguments
from recipes.run.recipe_cli import RecipeCLI
from recipes.support.data_options import DataOptions
from recipes.support.trained_on import NOTHING

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def write_image(path, colour=(120, 120, 120), size=(20, 20), seed=None):
    """Without a seed, it differs from any other."""
    path = Path(path)
    seed = zlib.crc32(os.fsencode(path)) if seed is None else seed
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).integers(-40, 40, (size[1], size[0], 3))
    Image.fromarray((noise + colour).astype(np.uint8)).save(path)


def write_classes(root, count, classes=COLOURS, first_seed=0):
    for name in classes:
        for index in range(count):
            colour = COLOURS.get(name, (120, 120, 120))
            write_image(Path(root, name, f"{index}.png"), colour, seed=first_seed + index)
    return Path(root)


def write_splits(root, train=8, val=3):
    write_classes(Path(root, "train"), train)
    write_classes(Path(root, "val"), val, first_seed=100)
    return Path(root)


def write_clothes(root, count, first=0):
    """Real pictures in class folders, which no model gets all right."""
    with np.load(files("recipes.data.fashion_mnist") / "images.npz") as arrays:
        pictures, labels = arrays["train_images"], arrays["train_labels"]
    for number in np.random.default_rng(0).permutation(len(labels))[first : first + count]:
        (folder := Path(root, f"kind{labels[number]}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pictures[number]).save(folder / f"{number}.png")
    return Path(root)


def blocks(seed, shot=0):
    """A picture of one part, with a little noise that differs from shot to shot."""
    pixels = np.random.default_rng(seed).integers(8, 248, (4, 4, 3)).repeat(6, 0).repeat(6, 1)
    noise = np.random.default_rng([seed, shot]).integers(-3, 4, pixels.shape)
    return Image.fromarray((pixels + noise).astype(np.uint8))


def write_parts(root, parts, shots=1):
    """Their two classes are arbitrary, so a fair score is at chance."""
    for part in parts:
        (folder := Path(root, "ab"[part % 2])).mkdir(parents=True, exist_ok=True)
        for shot in range(shots):
            blocks(part, shot).save(folder / f"part{part}_{shot}.png")
    return Path(root)


def splits_of(root, **settings):
    """As a run splits them."""
    options = DataOptions(**{"num_workers": 0, "holdout": 0.1} | settings)
    splitter = Splitter(open_source(options.checked_root(root), options), str(root), options)
    return splitter.for_run(splitter.listed(), NOTHING)[0]


def tiny(root, *more, config="quickstart"):
    """Arguments for a short run of a config."""
    return [
        *("--config", config, "--data.root", str(root), "--data.batch_size=8"),
        *("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
        *("--trainer.max_epochs=1", *map(str, more)),
    ]


def runner_for(arguments, **sections):
    """The CLI of `layerwise fit`, which has built all and not trained yet."""
    given = as_arguments(arguments, sections)
    given.subcommand = None
    return RecipeCLI(args=given, run=False)


def run(arguments, *callbacks):
    """Train as `layerwise fit` does."""
    cli = runner_for(arguments)
    cli.trainer.callbacks += callbacks
    cli.fit()
    return cli


def folder_of(cli):
    return Path(cli.trainer.loggers[0].log_dir)


def write_bands(root, count=8, bands=5, top=4000, dtype="uint16", side=20):
    """Two classes, which differ only in the last band. Returns each file's values."""
    written = {}
    for number in range(2 * count):
        values = np.random.default_rng(number).uniform(0.25, 0.75, (bands, side, side))
        values[-1] += 0.25 if number % 2 else -0.25
        path = Path(root, "ab"[number % 2], f"{number}.tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        written[str(path)] = (values * top).astype(dtype)
        tifffile.imwrite(path, written[str(path)].squeeze(), photometric="minisblack")
    return written


class Batches(Callback):
    """Each step's views and labels."""

    def __init__(self):
        self.seen = {}

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen[trainer.global_step] = batch


def names(images):
    return [images.name(index) for index in range(len(images))]


def weights_file(backbone, size, **args):
    """Of a backbone that has not trained, where a method needs pretrained weights."""
    model = Architecture.from_settings(backbone, size, False, None, args).build()
    torch.save(model.state_dict(), "weights.pth")
    return "weights.pth"


def run_on_random_weights(arguments):
    """They stand for trained ones, which linear evaluation needs."""
    runner = runner_for(arguments)
    runner.model.pretrained = True
    runner.fit()
    return runner


def packs(folder):
    return sorted(Path(folder).rglob("*.pack"))


def cached_count(folder):
    """The records in a cache, but for digests and thumbnails."""
    count = 0
    for pack in packs(folder):
        with pack.open("rb") as file:
            sizes = [size - records.HEADER_BYTES for *_, size in records.scan(file)]
            count += len(sizes) - sum(sizes.count(k.itemsize) for k in (DIGEST, THUMBNAIL))
    return count


def _zero_a_third(pack):
    content = pack.read_bytes()
    start, count = records.HEADER_BYTES + 8, len(content) // 3  # the first header stays whole
    pack.write_bytes(content[:start] + bytes(count) + content[start + count :])


def _flip_the_last_bit(pack):
    content = pack.read_bytes()
    pack.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


DAMAGE = {
    "truncated": lambda pack: os.truncate(pack, pack.stat().st_size // 2 + 1),
    "zeroed": lambda pack: pack.write_bytes(bytes(pack.stat().st_size)),
    "partly zeroed": _zero_a_third,
    "one bit": _flip_the_last_bit,
    "deleted": Path.unlink,
}
