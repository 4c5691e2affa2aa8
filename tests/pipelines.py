"""Data pipelines as users write them, on torchvision's transforms."""

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]
NORMALISE = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])


class Colours(Dataset):
    """Noisy red, green and blue images. It says nothing of its classes."""

    def __init__(self, count, views=None, seed=0, size=16):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.arange(count) % 3
        self.pixels = torch.randint(0, 80, (count, 3, size, size), generator=generator).byte()
        self.pixels[torch.arange(count), self.labels] += 160
        self.views = views
        self.augment = v2.Compose([v2.RandomResizedCrop(size, (0.5, 1)), NORMALISE])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image, label = self.pixels[index], int(self.labels[index])
        if self.views is None:
            return NORMALISE(image), label
        return [self.augment(image) for _ in range(self.views)], label


class Pipeline(LightningDataModule):
    def __init__(self, views: int = 2, batch_size: int = 8, size: int = 16, data_dir="/nowhere"):
        super().__init__()
        self.views, self.batch_size, self.size, self.data_dir = views, batch_size, size, data_dir

    def train_dataloader(self):
        return DataLoader(Colours(32, self.views, size=self.size), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Colours(12, seed=1, size=self.size), self.batch_size)

    test_dataloader = val_dataloader
