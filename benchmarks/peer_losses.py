"""Each loss beside lightly's, in float64."""

import torch
from lightly import loss as lightly

from benchmarks.common import print_table
from recipes.methods import barlow, byol, dino, mocov3, simclr, vicreg


def main() -> None:
    torch.manual_seed(0)
    a, b, c = torch.randn(3, 64, 32, dtype=torch.float64)
    peer_dino = lightly.DINOLoss(32, 0.07, 0.07, 0).double()
    students, teachers = torch.stack([a, b, c]), torch.stack([c, a])
    # For MoCo, a memory bank that holds exactly the other keys gives the same negatives.
    moco = []
    for index in range(len(a)):
        peer = lightly.NTXentLoss(0.2, memory_bank_size=(len(a) - 1, 32)).double()
        others = torch.nn.functional.normalize(b[torch.arange(len(b)) != index])
        peer.memory_bank.bank.copy_(others)
        moco.append(peer(a[index, None], b[index, None]))
    pairs = {
        "SimCLR": (simclr.nt_xent_loss(a, b, temperature=0.2), lightly.NTXentLoss(0.2)(a, b)),
        "BYOL": (byol.byol_loss(a, b), 2 + 2 * lightly.NegativeCosineSimilarity()(a, b)),
        "MoCo v3": (mocov3.contrastive_loss(a, b, 0.2), 0.4 * torch.stack(moco).mean()),
        "Barlow Twins": (barlow.barlow_loss(a, b, 0.005), lightly.BarlowTwinsLoss(0.005)(a, b)),
        "VICReg": (vicreg.vicreg_loss(a, b, (25, 25, 1)), lightly.VICRegLoss()(a, b)),
        "DINO": (
            dino.dino_loss(students, teachers, torch.zeros(32), 0.1, 0.07),
            peer_dino(list(teachers), list(students), teacher_temp=0.07),
        ),
    }
    rows = [[name, f"{abs(ours / theirs - 1):.0e}"] for name, (ours, theirs) in pairs.items()]
    print_table(["Loss", "Relative difference from lightly's"], rows)


if __name__ == "__main__":
    main()
