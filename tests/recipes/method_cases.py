"""Every method at a tiny size."""

from functools import partial

import torch

from recipes import methods
from toolkit import Optimization
from toolkit.optim import LARS

HEADS = {"hidden_dim": 16, "output_dim": 8}
DECODER = {"decoder_dim": 16, "decoder_depth": 1, "decoder_heads": 2}
METHODS = {
    "SimCLR": HEADS,
    "BYOL": HEADS,
    "MoCoV3": HEADS,
    "BarlowTwins": HEADS,
    "VICReg": HEADS,
    "DINO": HEADS | {"prototypes": 12},
    "LeJEPA": HEADS | {"directions": 6},
    "MAE": DECODER,
    "Supervised": {},
    "LinearEvaluation": {},
}
# Real pictures, and the published configs with smaller networks.
SMALL = [
    *("--data.root=fashion-mnist-10k", "--data.global_batch_size=16", "--data.image_size=32"),
    *("--model.hidden_dim=32", "--trainer.max_epochs=1", "--trainer.limit_train_batches=8"),
    *("--trainer.limit_val_batches=0", "--trainer.accelerator=cpu", "--trainer.precision=32-true"),
    *("--model.optimization.schedule.warmup_epochs=0", "--data.num_workers=0"),
]
PUBLISHED = {
    "cifar10/byol_resnet18": ["--model.backbone=resnet_mini"],
    "imagenet/mocov3_vit": ["--model.backbone=vit_mini"],
}


def build(name, backbone="vit_mini", **settings):
    torch.manual_seed(0)
    optimization = Optimization(partial(LARS, lr=0.5, trust_coefficient=0.02))
    settings = {"backbone": backbone, "image_size": 16} | METHODS[name] | settings
    method = getattr(methods, name)(optimization, **settings)
    method.pretrained |= name == "LinearEvaluation"  # its random backbone stands for a trained one
    return method
