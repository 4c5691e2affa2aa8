"""Cut images.npz from Debian's dataset-fashion-mnist: the first images of each split, in order."""

import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def read_split(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The images and labels of "train" or "t10k"."""

    def read(kind: str, header: int) -> NDArray[np.uint8]:
        packed = (folder / f"{split}-{kind}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header).copy()

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


if __name__ == "__main__":
    train_images, train_labels = read_split(DEBIAN, "train")
    val_images, val_labels = read_split(DEBIAN, "t10k")
    np.savez_compressed(
        Path(__file__).with_name("images.npz"),
        train_images=train_images[:8000],
        train_labels=train_labels[:8000],
        val_images=val_images[:2000],
        val_labels=val_labels[:2000],
    )
