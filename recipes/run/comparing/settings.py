"""The settings in which some runs differ."""

from collections.abc import Iterator, Sequence
from typing import Any

from recipes.config.keys import PLAIN_DICTS, Settings, last_name

# These say where a run goes and what it shows, and change none of its figures.
_IGNORED = {"seed_everything", "run_dir", "ckpt_path", "tensorboard", "checkpoint"}
_IGNORED |= {"trainer.default_root_dir", "trainer.logger", "trainer.enable_progress_bar"}
_IGNORED |= {"trainer.enable_model_summary", "data.download_dir"}

ByRun = dict[int, Any]  # a setting's value in each run that has it, by the run's place


def differing(configs: Sequence[Settings]) -> dict[str, ByRun]:
    """The settings that have several values, by their dotted keys."""
    return dict(_differing(dict(enumerate(configs)), ""))


def _differing(values: ByRun, key: str) -> Iterator[tuple[str, ByRun]]:
    first, *others = values.values()
    if key in _IGNORED or all(other == first for other in others):
        return
    if last_name(key) in PLAIN_DICTS or not _are_sections(list(values.values())):
        yield key, values
        return
    sections: dict[int, dict[Any, Any]] = {
        run: dict(enumerate(value)) if isinstance(value, list) else dict(value)
        for run, value in values.items()
    }
    classes = {run: section.pop("class_path", None) for run, section in sections.items()}
    if len(set(map(str, classes.values()))) > 1:
        yield key, classes
    for section in sections.values():
        section.update(section.pop("init_args", None) or {})
    for name in dict.fromkeys(name for section in sections.values() for name in section):
        # An argument that a run's class does not take is no difference of its own.
        takers = [classes[run] for run, section in sections.items() if name in section]
        own = {
            run: section.get(name) for run, section in sections.items() if classes[run] in takers
        }
        yield from _differing(own, f"{key}.{name}".lstrip("."))


def _are_sections(values: list[Any]) -> bool:
    """Whether the values are all dicts, or all equally long lists of dicts."""
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return all(isinstance(item, dict) for value in values for item in value)
    return all(isinstance(value, dict) for value in values)
