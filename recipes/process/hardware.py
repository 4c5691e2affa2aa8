"""The devices of a run, and whether torch can use them."""

import warnings
from typing import TYPE_CHECKING, NamedTuple

import torch

from recipes.support.summary import counted
from toolkit.errors import BadValue
from toolkit.support.devices import device_name

if TYPE_CHECKING:
    from lightning.fabric import Fabric


class Rank(NamedTuple):
    """A process that computes features: its device, and Fabric if it shares the work."""

    device: torch.device
    fabric: "Fabric | None" = None

    @property
    def is_first(self) -> bool:
        return self.fabric is None or self.fabric.is_global_zero

    @property
    def world_size(self) -> int:
        return self.fabric.world_size if self.fabric else 1


def cuda_problem(index: int = 0) -> str | None:
    """Why a GPU cannot be used, if it cannot. This puts nothing on it."""
    build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda},"
    with warnings.catch_warnings(record=True) as caught:  # torch gives its reasons as warnings
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            reason = f" ({str(caught[0].message).partition('. ')[0]})" if caught else ""
            if torch.version.cuda is None and torch.version.hip is None:
                return f"torch {torch.__version__} is built without CUDA"
            return f"{build} finds no driver that is new enough for it{reason}"
        major, minor = torch.cuda.get_device_capability(index)
    targets = torch.cuda.get_arch_list()
    if torch.version.hip or not targets or any(_serves(name, major, minor) for name in targets):
        return None
    return f"{build} has no code for a GPU of compute capability {major}.{minor}"


def _serves(target: str, major: int, minor: int) -> bool:
    """Whether a build runs on a GPU: sm_86 within its generation, compute_86 on later ones too."""
    kind, _, number = target.partition("_")
    built = divmod(int(number.rstrip("af")), 10)
    return built <= (major, minor) and (kind == "compute" or built[0] == major)


def best_device(index: int | None = None) -> torch.device:
    """The GPU with this index, by default the current one, or else the CPU."""
    problem = cuda_problem(index or 0) if torch.cuda.device_count() else None
    if problem:
        print(f"Using the CPU: there is a GPU, but {problem}")
    if problem or not torch.cuda.device_count():
        return torch.device("cpu")
    return torch.device("cuda" if index is None else f"cuda:{index}")


def check_usable(device: torch.device, way_out: str = "add --trainer.accelerator cpu") -> None:
    if device.type == "cuda" and (problem := cuda_problem(device.index or 0)):
        raise BadValue(
            f"there is a GPU, but {problem}. Install a torch that suits the GPU and its driver "
            f"(see pytorch.org), or {way_out}"
        )


def describe_machine(
    device: torch.device, precision: str, workers: int | None, ranks: int = 1
) -> str:
    """Describe the machine for a summary. `workers` is None for images in memory."""
    loading = "the images in memory" if workers is None else counted(workers, "loader worker")
    if ranks == 1:
        return f"{device_name(device)}, {precision}, {loading}"
    return f"{ranks} ranks on {device_name(device)}, {precision}, {loading} on each"
