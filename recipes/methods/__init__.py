"""One file for each method, with its loss."""

from recipes.methods.barlow import BarlowTwins
from recipes.methods.base import Method
from recipes.methods.base.ema import TeacherMethod
from recipes.methods.byol import BYOL
from recipes.methods.dino import DINO
from recipes.methods.distillation import Distillation
from recipes.methods.lejepa import LeJEPA
from recipes.methods.linear import LinearEvaluation
from recipes.methods.mae import MAE
from recipes.methods.mocov3 import MoCoV3
from recipes.methods.simclr import SimCLR
from recipes.methods.supervised import Supervised
from recipes.methods.vicreg import VICReg

__all__ = [
    "BYOL",
    "DINO",
    "MAE",
    "BarlowTwins",
    "Distillation",
    "LeJEPA",
    "LinearEvaluation",
    "Method",
    "MoCoV3",
    "SimCLR",
    "Supervised",
    "TeacherMethod",
    "VICReg",
]
