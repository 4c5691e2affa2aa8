"""Does SimCLR learn from images that are not 8-bit RGB?"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from benchmarks.common import against, packaged_clothes, print_machine, print_table
from benchmarks.recipe_runs import run_recipe

BANDS, TELLING_BAND = 13, 10  # the eleventh
CONFIG = Path(__file__).with_suffix(".yaml")


def write_clothes(root: Path) -> None:
    """The packaged images as 8-bit PNG, and with 12 bits in 16-bit TIFF."""
    splits = packaged_clothes()
    for split, images in (("train", splits.train), ("val", splits.whole_val)):
        assert images is not None and images.pixels is not None
        for index, (pixels, label) in enumerate(zip(images.pixels, images.labels, strict=True)):
            plain, deep = (root / kind / split / str(int(label)) for kind in ("8", "12"))
            for folder in (plain, deep):
                folder.mkdir(parents=True, exist_ok=True)
            grey = pixels[0].numpy()
            Image.fromarray(grey).save(plain / f"{index}.png")
            tifffile.imwrite(deep / f"{index}.tif", np.rint(grey * (4095 / 255)).astype(np.uint16))


def write_bands(root: Path, others: str) -> None:
    """A garment in one band. Each other band has noise or any garment, in a range of its own."""
    splits, random = packaged_clothes(), np.random.default_rng(0)
    floors, gains = random.uniform(0, 2000, (BANDS, 1, 1)), random.uniform(4, 40, (BANDS, 1, 1))
    for split, images in (("train", splits.train), ("val", splits.whole_val)):
        assert images is not None and images.pixels is not None
        greys = images.pixels[:, 0].numpy()
        for index, label in enumerate(images.labels.tolist()):
            shown = greys[random.integers(len(greys), size=BANDS)]
            if others == "noise":
                shown = random.integers(256, size=shown.shape)
            shown[TELLING_BAND] = greys[index]
            (folder := root / split / str(label)).mkdir(parents=True, exist_ok=True)
            bands = (floors + gains * shown).astype(np.uint16)
            tifffile.imwrite(
                folder / f"{index}.tif", bands, photometric="minisblack", planarconfig="separate"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=["depth", "bands"])
    args = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)

        def train(data: str, *more: str) -> dict[str, list[float]]:
            places = f"--data.root={root / data}", f"--trainer.default_root_dir={root / 'runs'}"
            return run_recipe([f"--config={CONFIG}", *places, *more])

        if args.only != "bands":
            write_clothes(root)
            rows = []
            for seed in range(args.seeds):
                runs = (train(bits, f"--seed_everything={seed}") for bits in ("8", "12"))
                plain, deep = (100 * run["val/knn_top1"][-1] for run in runs)
                rows.append(
                    [seed, f"{plain:.2f}", f"{deep:.2f}", against(abs(plain - deep), at_most=1.5)]
                )
            print_table(["Seed", "kNN, 8 bits", "kNN, 12 bits", "Difference"], rows)
        if args.only != "depth":
            one_view = "--data.views=[{copies: 1, crop_scale: [0.8, 1.0]}]"
            rows = []
            for others in ("noise", "garments"):
                write_bands(root / others, others)
                for method, more in (("SimCLR", []), ("Supervised", [one_view])):
                    knn = train(others, f"--model={method}", *more)["val/knn_top1"]
                    rows.append([others, method, f"{100 * knn[0]:.2f}", f"{100 * knn[-1]:.2f}"])
            print_table(["In the other 12 bands", "Method", "kNN at the start", "At the end"], rows)


if __name__ == "__main__":
    main()
