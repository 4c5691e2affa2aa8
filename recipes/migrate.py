"""Bring a recipe's checkpoint, config or export to today's format, in the toolkit's chain.

No other reader knows of the older formats. docs/files.md says how they differ.
"""

from pathlib import Path
from typing import Any

import yaml

from recipes.support.catalogue import packaged
from recipes.support.inputs import MEAN, STD
from recipes.support.yaml_text import HEADER, parse_config, read_config
from toolkit import migrate as toolkit
from toolkit.migrate import Checkpoint, Migrations

Settings = dict[str, Any]
_OLD_HEADER = "# lightning.pytorch=="  # of a config that `fit` wrote in format 1 or 2


def _add_batch_seed(checkpoint: Checkpoint) -> None:
    """Format 1 took it from `seed_everything`, or else 0."""
    checkpoint.setdefault("ImageData", {"seed": 0, "seed_everything": None})


def _add_working_dir(checkpoint: Checkpoint) -> None:
    """The run's folder lay below it, in `default_root_dir`."""
    if run := checkpoint.get("callbacks", {}).get("RunFolder"):
        runs = Path(run["earlier"][-1][0]).parent
        root = Path(parse_config(run["config"], "its config")["trainer"]["default_root_dir"] or ".")
        run["working_dir"] = str(Path(*runs.parts[: len(runs.parts) - len(root.parts)]))


def _add_input_settings(record: dict[str, Any]) -> None:
    """Without a range, even a null one, an encoder has seen 8-bit RGB at each file's own depth."""
    if "intensity" not in record:
        defaults = {"channels": 3, "mean": list(MEAN), "std": list(STD)}
        record |= defaults | record | {"intensity": None, "declared_depth": True}


def _complete_encoder(checkpoint: Checkpoint) -> None:
    record = checkpoint["encoder"]
    # Release 0.1.0 shuffled its hold-out and kept no list, so any image may have been trained on.
    record["holdout_is_known"] = "intensity" in record
    _add_input_settings(record)
    record.setdefault("supervised", record["method"] in ("Supervised", "LinearEvaluation"))
    record.setdefault("freeze_batch_norm", None)
    record["prefers_teacher"] = "running_centre" in checkpoint["state_dict"]  # DINO's
    for state in _data_states(checkpoint):
        record["holdout_is_known"] &= not state.pop("legacy_holdout", False)
        state |= {"images": None, "skips_unlabelled": False} | state


def _data_states(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The data module's, which is under the name of its class."""
    return [
        one for one in checkpoint.values() if isinstance(one, dict) and "seed_everything" in one
    ]


def _add_trained_on(checkpoint: Checkpoint) -> None:
    """It has no sketches, so any image of its classes counts, unless its run had held that out."""
    record, fingerprint = checkpoint["encoder"], None
    run = checkpoint.get("callbacks", {}).get("RunFolder")
    for state in _data_states(checkpoint):
        fingerprint = state["images"]
        data = parse_config(run["config"], "its config").get("data", {}) if run else {}
        state["holdout"] = data.get("holdout")
    unlisted = [[record["classes"], fingerprint]] if record["classes"] else []
    tunes = record["supervised"] and record["method"] != "LinearEvaluation"
    record["trained_on"] = {
        "backbone": {"sketches": None, "unlisted": unlisted if tunes else []},
        "classifier": {"sketches": None, "unlisted": unlisted},
    }


def _add_trained_on_to_export(config: dict[str, Any]) -> None:
    """With a classifier, it does not say whether its backbone was trained on labels too."""
    part = {"images": 0, "unlisted_classes": config.get("classes", [])}
    config["trained_on"] = {"sha256": None, "backbone": part, "classifier": part}


def _keep_old_defaults(arguments: Settings) -> None:
    """Those of MoCo v3 and of MAE, which also hold for a subclass of either."""
    if "stable_vit" in arguments:
        arguments.setdefault("predictor_end", "bias")
    if "stable_vit" in arguments or "decoder_depth" in arguments:
        arguments.setdefault("xavier", False)


def _migrate_settings(settings: Settings) -> Settings:
    model, data = settings.get("model"), settings.get("data")
    if isinstance(model, dict) and isinstance(model.get("init_args"), dict):
        _keep_old_defaults(model["init_args"])
    if isinstance(data, dict):
        data.setdefault("negative_labels", "unlabelled")
    if isinstance(data, dict) and data.get("global_batch_size") and data.get("batch_size") == 256:
        data["batch_size"] = None  # 256 stood for unset
    return settings


def _complete_run(checkpoint: Checkpoint) -> None:
    _keep_old_defaults(checkpoint.get("hyper_parameters", {}))
    if run := checkpoint.get("callbacks", {}).get("RunFolder"):
        settings = _migrate_settings(parse_config(run["config"], "its config"))
        run["config"] = HEADER + yaml.safe_dump(settings, sort_keys=False)
        run.setdefault("objects", [])
        run["id"] = ""
        run.setdefault("precision", settings["trainer"]["precision"] or "32-true")
        # The packaged config's name was not stored. It may have been any.
        run["packaged_configs"] = list(packaged())
        run.pop("edition", None)


def _complete_best(checkpoint: Checkpoint) -> None:
    """Its score came with no id of its run, and no checksum of its images."""
    if isinstance(checkpoint.get("best"), list):
        checkpoint["best"] += ["", None]


MIGRATIONS: Migrations = {
    2: [*toolkit.MIGRATIONS[2], _add_batch_seed, _add_working_dir],
    3: [*toolkit.MIGRATIONS[3], _complete_encoder, _add_trained_on, _complete_run, _complete_best],
}


def migrate_checkpoint(checkpoint: Checkpoint, name: str) -> None:
    toolkit.migrate(checkpoint, name, MIGRATIONS)


def migrate_export(config: dict[str, Any], name: str) -> None:
    """Its `config.json`. Format 1 had no checksum."""
    steps: Migrations = {
        2: [lambda old: old.update(sha256=None)],
        3: [
            _add_input_settings,
            _add_trained_on_to_export,
            lambda old: old.update(multi_label=False),
        ],
    }
    toolkit.migrate(config, name, steps, key="format")


def read_migrated_config(path: Path) -> Settings:
    settings = read_config(path)
    return _migrate_settings(settings) if _starts_with(path, _OLD_HEADER) else settings


def is_a_runs_config(path: Path) -> bool:
    """An older one cannot be told from any other LightningCLI's."""
    return path.is_file() and _starts_with(path, HEADER)


def _starts_with(path: Path, header: str) -> bool:
    return path.read_text(encoding="utf-8-sig", errors="replace").startswith(header)
