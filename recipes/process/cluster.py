"""The processes that torchrun or srun has started, by their variables. This needs no torch."""

import os
from typing import NamedTuple


class Cluster(NamedTuple):
    launcher: str
    rank: int
    ranks: int
    nodes: int

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes


def find_cluster() -> Cluster | None:
    """The job that this process is a rank of, if any. torchrun may itself run under srun."""
    variables = os.environ
    if "TORCHELASTIC_RUN_ID" in variables:
        ranks = int(variables["WORLD_SIZE"])
        nodes = ranks // int(variables["LOCAL_WORLD_SIZE"])
        return Cluster("torchrun", int(variables["RANK"]), ranks, nodes)
    ranks = int(variables.get("SLURM_NTASKS", 1))
    # A batch script and an interactive shell have the job's variables, but are not its tasks.
    is_script = variables.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in variables
    is_shell = variables.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if ranks == 1 or is_script or is_shell or "SLURM_PROCID" not in variables:
        return None
    nodes = int(variables.get("SLURM_NNODES", 1))
    return Cluster("srun", int(variables["SLURM_PROCID"]), ranks, nodes)
