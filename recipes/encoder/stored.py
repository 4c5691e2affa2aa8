"""An encoder as a checkpoint or an export holds it. Reading one builds and imports nothing."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

import safetensors.torch
from torch import Tensor, nn

from recipes.encoder.backbones import OWN, Architecture
from recipes.encoder.classifier import Classifier
from recipes.encoder.stock import find_stock, without_sources
from recipes.migrate.models import digests_of, migrate_checkpoint, migrate_export
from recipes.support.inputs import Inputs
from recipes.support.limits import MAX_SIDE, check_sizes
from recipes.support.paths import EXPORT_CONFIG, EXPORT_TRAINED_ON, EXPORT_WEIGHTS
from recipes.support.placeholders import is_placeholder
from recipes.support.trained_on import NOTHING, TrainedOn
from toolkit.checkpoint.allowlist import Allowed, check_allowed
from toolkit.errors import BadValue, MismatchedWeights, MissingFile, Refusal

KEY = "encoder"  # in a checkpoint
Weights = dict[str, Tensor]
Network = Literal["student", "teacher"]  # the one that gradients train, and its moving average
Use = Literal["features", "classifier", "export"]  # what a model is opened for
SAVED_BY_TRANSFORMERS = "transformers_version"  # a key of the config, which an export lacks
_PREFIX, _TEACHER = "backbone.", "teacher.0."  # of their weights among a method's

_OWN_MODULES = Allowed((nn.Module,), packages=())
_NAME_THE_BACKBONE = (
    "name the backbone yourself, with --config for fit, --backbone for embed or backbone= in Python"
)


@dataclass(frozen=True)
class StoredEncoder:
    name: str  # of the file, for messages
    architecture: Architecture
    image_size: int
    eval_crop: float
    weights: Weights
    inputs: Inputs
    classifier: Classifier | None = None
    trained_on: TrainedOn = NOTHING
    network: Network | None = None  # which one `weights` are, if the file holds two
    is_ours: bool = False  # so `trained_on` was kept. Of another library's model nothing is known
    is_bare: bool = False  # a file of weights alone, whose backbone the user has named

    def __post_init__(self) -> None:
        check_sizes(MAX_SIDE, **{f"the image size in {self.name}": self.image_size})
        if not 0 < self.eval_crop <= 1 or type(self.image_size) is not int:
            raise BadValue(f"{self.name} is damaged: its image size or eval_crop is impossible")
        check_weights(self.weights, self.name)

    @classmethod
    def from_checkpoint(
        cls, checkpoint: dict[str, Any], name: str, network: Network | None, use: Use
    ) -> Self:
        with reading(name):
            migrate_checkpoint(checkpoint, name)
            about, everything = checkpoint[KEY], checkpoint["state_dict"]
            teacher = weights_below(_TEACHER, everything)
            network = chosen_network(network, bool(teacher), use in about["teacher_for"], name)
            is_teacher = network == "teacher"
            return cls(
                name,
                stored_architecture(about["architecture"], name),
                about["image_size"],
                about["eval_crop"],
                teacher if is_teacher else weights_below(_PREFIX, everything),
                Inputs.from_stored(about, name),
                None if is_teacher else Classifier.of_method(everything, about),
                TrainedOn.from_stored(about["trained_on"]["backbone"]),
                network,
                is_ours=True,
            )

    @classmethod
    def from_export(cls, folder: Path) -> Self:
        for file in (EXPORT_CONFIG, EXPORT_WEIGHTS):
            if not (folder / file).is_file():
                raise MissingFile(
                    f"{folder} has no {file}: give a checkpoint, or an export's folder"
                )
        with reading(name := str(folder)):
            config = json.loads((folder / EXPORT_CONFIG).read_bytes())
            migrate_export(config, name)
            content = _verified(folder / EXPORT_WEIGHTS, config["sha256"])
            weights, classifier = safetensors.torch.load(content), None
            trained_on = _trained_on(folder, config)
            if head := config.get("classifier"):
                check_weights(weights, name)
                layer = (weights.pop(f"{head}.{part}") for part in ("weight", "bias"))
                classifier = Classifier(
                    list(map(str, config["classes"])),
                    next(layer),
                    next(layer),
                    trained_on=trained_on["classifier"],
                    multi_label=bool(config["multi_label"]),
                )
            return cls(
                name,
                stored_architecture(config, name),
                config["input_size"],
                config["eval_crop"],
                weights,
                Inputs.from_stored(config, name),
                classifier,
                trained_on["backbone"],
                is_ours=True,
            )


def check_network(network: object, setting: str = "network") -> None:
    if network not in (None, *get_args(Network)):
        raise BadValue(f"{setting} must be student or teacher, got {network!r}")


def chosen_network(
    wanted: Network | None, has_teacher: bool, prefers_teacher: bool, name: str
) -> Network | None:
    """The network to take from one of our methods, or None if it has only the one."""
    if has_teacher:
        return wanted or ("teacher" if prefers_teacher else "student")
    if wanted == "teacher":
        raise BadValue(
            f"{name} holds no teacher, as only checkpoints of BYOL, MoCo v3, DINO and their like "
            "do: unset network"
        )
    return None


def is_an_export(config: Mapping[str, Any]) -> bool:
    """Whether a config is our export's. transformers keeps our keys, and adds its version."""
    return "library" in config and SAVED_BY_TRANSFORMERS not in config


def _verified(file: Path, sha256: str | None) -> bytes:
    content = file.read_bytes()
    if sha256 not in (None, hashlib.sha256(content).hexdigest()):
        raise BadValue(f"{file} is damaged or changed: it fails its checksum")
    return content


def _trained_on(folder: Path, config: dict[str, Any]) -> dict[str, TrainedOn]:
    """The images that an export has learnt. Its owner may have removed their digests."""
    about, file = config["trained_on"], folder / EXPORT_TRAINED_ON
    lists = safetensors.torch.load(_verified(file, about["sha256"])) if file.is_file() else {}
    found = {}
    for part in ("backbone", "classifier"):
        is_complete = about[part]["is_complete"] and (part in lists or not about[part]["images"])
        found[part] = TrainedOn(digests_of(lists.get(part)).numpy(), bool(is_complete))
    return found


def weights_below(prefix: str, weights: Weights) -> Weights:
    return {key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)}


def prepare_checkpoint(checkpoint: dict[str, Any], name: str) -> None:
    """Migrate one whose heads and optimizer will be loaded too, and check all its tensors."""
    if KEY not in checkpoint:
        raise BadValue(f"{name} is not a checkpoint of a recipe")
    with reading(name):
        migrate_checkpoint(checkpoint, name)
        check_weights(checkpoint["state_dict"], name)
        for optimizer in checkpoint.get("optimizer_states", ()):
            for state in optimizer["state"].values():
                check_weights(state, name)
        stored_architecture(checkpoint[KEY]["architecture"], name)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Report a file as damaged if anything in it is missing or of the wrong kind."""
    try:
        yield
    except Refusal:
        raise
    except (
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        safetensors.SafetensorError,
    ) as error:
        raise BadValue(f"{name} is damaged ({type(error).__name__}: {error})") from error


def check_weights(weights: Mapping[str, Any], name: str) -> None:
    for key, weight in weights.items():
        if not isinstance(weight, Tensor):  # a module's extra state
            continue
        if weight.is_sparse or weight.is_meta or weight.nbytes > weight.untyped_storage().nbytes():
            raise BadValue(f"{name} is damaged: {key} is larger than its stored values")
        # A finite sum is the quick proof. One that overflows proves nothing.
        if weight.is_floating_point() and not (weight.sum().isfinite() or weight.isfinite().all()):
            masks_out = "mask" in key and bool((weight.isfinite() | weight.isneginf()).all())
            if not masks_out:
                raise BadValue(f"{name} has NaN or infinity in {key}: use an earlier checkpoint")


def check_fit(model: nn.Module, weights: Mapping[str, Any], name: str, strict: bool = True) -> None:
    """Raise a short error if the weights do not fit. torch's own lists every tensor."""
    own = model.state_dict()
    lazy = {key: weights.get(key) for key, w in own.items() if nn.parameter.is_lazy(w)}
    ours, theirs = (
        {key: list(w.shape) if isinstance(w, Tensor) else [] for key, w in side.items()}
        for side in (own | lazy, weights)
    )
    keys = [key for key in ours | theirs if strict or (key in ours and key in theirs)]
    if wrong := [key for key in keys if ours.get(key) != theirs.get(key)]:
        here, there = (side.get(wrong[0], "absent") for side in (ours, theirs))
        raise MismatchedWeights(
            f"the weights in {name} do not fit this model: {wrong[0]} is {there} there and {here} "
            f"here, and {len(wrong) - 1} more differ. Keep the model's settings as they were"
        )


def allowed_arguments(backbone: str, args: Any, name: str) -> dict[str, Any]:
    """Stored `backbone_args`, which may name no class, file or address."""
    args = dict(args or {})
    if find_stock(backbone):
        args = without_sources(args)  # the stored weights take their place
    check_allowed({"backbone_args": args}, {}, name, _NAME_THE_BACKBONE)
    return args


def check_may_build(backbone: str, name: str) -> None:
    """Refuse a stored backbone that is not stock, unless it is the user's own imported class."""
    if not is_placeholder(backbone):
        spec = {"backbone": {"class_path": backbone}}
        check_allowed(spec, {"backbone": _OWN_MODULES}, name, _NAME_THE_BACKBONE)


def stored_architecture(stored: dict[str, Any], name: str) -> Architecture:
    library, model = stored["library"], stored["name"]
    if library == OWN:
        return Architecture(OWN, str(model), dict(stored["args"]), bool(stored["small_stem"]))
    if find_stock(full := f"{library}/{model}") != (library, model):
        raise BadValue(
            f"{name} names the backbone {full[:80]!r}, which is no installed stock model"
        )
    args = allowed_arguments(full, stored["args"], name)
    return Architecture(library, model, args, bool(stored["small_stem"]))
