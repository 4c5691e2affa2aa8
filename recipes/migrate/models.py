"""Migrate checkpoints and exports, in the toolkit's chain."""

from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from recipes.migrate.configs import keep_old_defaults, migrate_settings
from recipes.support.catalogue import packaged
from recipes.support.inputs import MEAN, STD
from recipes.support.yaml_text import HEADER, parse_config
from toolkit import migrate as toolkit
from toolkit.migrate import Checkpoint, Migrations


def _add_batch_seed(checkpoint: Checkpoint) -> None:
    """Add the batches' seed, which format 1 took from `seed_everything`, or else 0."""
    checkpoint.setdefault("ImageData", {"seed": 0, "seed_everything": None})


def _add_working_dir(checkpoint: Checkpoint) -> None:
    """Add the working directory. The run's folder lay below it, in `default_root_dir`."""
    if run := checkpoint.get("callbacks", {}).get("RunFolder"):
        runs = Path(run["earlier"][-1][0]).parent
        root = Path(parse_config(run["config"], "its config")["trainer"]["default_root_dir"] or ".")
        run["working_dir"] = str(Path(*runs.parts[: len(runs.parts) - len(root.parts)]))


def _add_input_settings(record: dict[str, Any]) -> None:
    """Complete an encoder without a range, which has seen RGB at each file's declared depth."""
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
    """Find the data module's state, which is under the name of its class."""
    return [
        one for one in checkpoint.values() if isinstance(one, dict) and "seed_everything" in one
    ]


def _add_trained_on(checkpoint: Checkpoint) -> None:
    """Mark the images whose labels a model had learnt as unknown: format 2 had no list."""
    record = checkpoint["encoder"]
    run = checkpoint.get("callbacks", {}).get("RunFolder")
    for state in _data_states(checkpoint):
        data = parse_config(run["config"], "its config").get("data", {}) if run else {}
        state["holdout"] = data.get("holdout")
    unlisted = record["classes"]
    tunes = record["supervised"] and record["method"] != "LinearEvaluation"
    record["trained_on"] = {
        "backbone": {"sketches": None, "unlisted": unlisted if tunes else []},
        "classifier": {"sketches": None, "unlisted": unlisted},
    }


def _add_trained_on_to_export(config: dict[str, Any]) -> None:
    """Mark an export's learnt images as unknown, as format 2 does not say if there are any."""
    part = {"images": 0, "unlisted_classes": ["any"]}
    config["trained_on"] = {"sha256": None, "backbone": part, "classifier": part}


def _complete_run(checkpoint: Checkpoint) -> None:
    keep_old_defaults(checkpoint.get("hyper_parameters", {}))
    if run := checkpoint.get("callbacks", {}).get("RunFolder"):
        settings = migrate_settings(parse_config(run["config"], "its config"))
        run["config"] = HEADER + yaml.safe_dump(settings, sort_keys=False)
        run.setdefault("objects", [])
        run["id"] = ""
        run.setdefault("precision", settings["trainer"]["precision"] or "32-true")
        # The packaged config's name was not stored. It may have been any.
        run["packaged_configs"] = list(packaged())
        run.pop("edition", None)


def _complete_best(checkpoint: Checkpoint) -> None:
    """Complete a best score, which had no id of its run and no checksum of its images."""
    if isinstance(checkpoint.get("best"), list):
        checkpoint["best"] += ["", None]


def digests_of(rows: Tensor | None) -> Tensor:
    """The digests in a stored tensor, which in format 3 has 56 more bytes after each."""
    if rows is None or not len(rows):
        return torch.zeros(0, dtype=torch.int64)
    return rows if rows.dtype == torch.int64 else rows.cpu().view(torch.int64)[::8].unique()


def keep_only_digests(record: dict[str, Any]) -> None:
    """Reduce sketches to digests, in an encoder's record or a method's state dict's metadata."""
    for part, old in record.get("trained_on", {}).items():
        if "sketches" in old:
            new = {"digests": digests_of(old["sketches"]), "is_complete": not old["unlisted"]}
            record["trained_on"][part] = new


def _drop_what_shows_images(checkpoint: Checkpoint) -> None:
    """Drop the sketches. Names' checksums stay in memory, for a resume to find its hold-out by."""
    keep_only_digests(checkpoint["encoder"])
    keep_only_digests(getattr(checkpoint["state_dict"], "_metadata", {}).get("", {}))
    holdout_is_known = checkpoint["encoder"].pop("holdout_is_known")
    for state in _data_states(checkpoint):
        names, holdout = state.pop("images"), state.pop("holdout")
        state["split"] = {
            "by_name": torch.zeros(0, 2, dtype=torch.int32) if names is None else names,
            "holdout": holdout if holdout_is_known else 0,
        }


def _add_teachers_uses(checkpoint: Checkpoint) -> None:
    """Keep the features that a DINO run gave, which were its student's in all but an export."""
    record = checkpoint["encoder"]
    record["teacher_for"] = ["export"] if record.pop("prefers_teacher") else []


def _mark_incomplete_lists(config: dict[str, Any]) -> None:
    for part in ("backbone", "classifier"):
        old = config["trained_on"][part]
        config["trained_on"][part] = {
            "images": old["images"],
            "is_complete": not old["unlisted_classes"],
        }


MIGRATIONS: Migrations = {
    2: [*toolkit.MIGRATIONS[2], _add_batch_seed, _add_working_dir],
    3: [*toolkit.MIGRATIONS[3], _complete_encoder, _add_trained_on, _complete_run, _complete_best],
    4: [*toolkit.MIGRATIONS[4], _drop_what_shows_images, _add_teachers_uses],
}


def migrate_checkpoint(checkpoint: Checkpoint, name: str) -> None:
    toolkit.migrate(checkpoint, name, MIGRATIONS)


def migrate_export(config: dict[str, Any], name: str) -> None:
    """Migrate an export's `config.json`. Format 1 had no checksum."""
    steps: Migrations = {
        2: [lambda old: old.update(sha256=None)],
        3: [
            _add_input_settings,
            _add_trained_on_to_export,
            lambda old: old.update(multi_label=False),
        ],
        4: [_mark_incomplete_lists],
    }
    toolkit.migrate(config, name, steps, key="format")
