"""Callbacks for any LightningModule."""

from toolkit.callbacks.checkpoint import SafeCheckpoint
from toolkit.callbacks.checkpoint import stop_if_terminated as stop_if_terminated
from toolkit.callbacks.collapse import CollapseMonitor
from toolkit.callbacks.knn import KNNMonitor
from toolkit.callbacks.noise_scale import NoiseScaleMonitor
from toolkit.callbacks.non_finite import NonFiniteGuard
from toolkit.callbacks.spikes.guard import SpikeGuard
from toolkit.callbacks.trust_ratio import TrustRatioMonitor

__all__ = [
    "CollapseMonitor",
    "KNNMonitor",
    "NoiseScaleMonitor",
    "NonFiniteGuard",
    "SafeCheckpoint",
    "SpikeGuard",
    "TrustRatioMonitor",
]
