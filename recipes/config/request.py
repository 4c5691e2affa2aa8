"""What the user has asked of `fit`, as layers of settings. Reading it needs no torch."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

from recipes.config.merge import CLASS_SETTINGS, Settings, as_list, merge
from recipes.migrate.configs import read_migrated_config
from recipes.support import limits, paths
from recipes.support.catalogue import find_config, packaged_name
from recipes.support.yaml_text import parse, read_config
from toolkit.errors import BadValue, MissingFile

_IF_TRANSFORMER = "if_transformer"  # a config's section with settings for such a backbone
_LIMITS = {
    "data": {"image_size": limits.MAX_SIDE, "num_workers": limits.MAX_PROCESSES},
    "data.views": {"size": limits.MAX_SIDE, "copies": limits.MAX_VIEWS},
    "model": {"hidden_dim": limits.MAX_WIDTH, "output_dim": limits.MAX_WIDTH},
    "trainer": {"devices": limits.MAX_PROCESSES},
}


@dataclass
class Request:
    """Later layers win: configs, then options wherever they stand, then sections from Python."""

    configs: list[tuple[str | None, Settings]] = field(default_factory=list)  # with packaged names
    overrides: list[Settings] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)  # by dotted key; no parser sees them
    name: str = "run"
    help_words: list[str] = field(default_factory=list)
    prints_config: bool = False
    has_transformer: bool = False  # known only once the model is

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "Request":
        request, rest = cls(), iter(words)
        for word in rest:
            flag, equals, text = word.partition("=")
            if word == "--print_config":
                request.prints_config = True
            elif word == "--help_all" or flag.endswith(".help"):
                request.help_words = [word, *rest][:2]
            elif flag != "-c" and not flag.startswith("--"):
                raise BadValue(f"{word} is no option: see `layerwise fit --help`")
            elif (value := text if equals else next(rest, None)) is None:
                raise BadValue(f"{flag} needs a value")
            elif flag in ("-c", "--config"):
                request.add_config(value)
            else:
                request.overrides.append({flag[2:]: _value(flag, value)})
        # Classes first, so that an option that the class lacks is an error wherever it stands.
        request.overrides.sort(key=lambda o: min(o).rpartition(".")[2] not in CLASS_SETTINGS)
        sizes = ("data.batch_size", "data.global_batch_size")
        if all(any(option.get(size) for option in request.overrides) for size in sizes):
            raise BadValue(f"give --{sizes[0]} or --{sizes[1]}, not both")
        return request

    def add_config(self, name: str) -> None:
        path = find_config(name)
        settings = read_migrated_config(path)
        if known := packaged_name(path):
            settings["data"]["shrink_batch"] = True
        if not self.configs and path.stem != "config":
            self.name = path.stem
        self.configs.append((known, settings))

    @property
    def packaged_configs(self) -> list[str]:
        return [name for name, _ in self.configs if name]

    @property
    def packaged_epochs(self) -> int:
        """The length that the packaged configs were designed for, or 0."""
        packaged: Settings = reduce(merge, (config for name, config in self.configs if name), {})
        return packaged.get("trainer", {}).get("max_epochs") or 0

    def objects_in(self, section: str) -> dict[str, Any]:
        prefix = f"{section}."
        return {k.removeprefix(prefix): v for k, v in self.objects.items() if k.startswith(prefix)}

    def layers(self, packaged: bool = True) -> list[Settings]:
        layers = []
        for name, config in self.configs:
            if packaged or not name:
                layers.append({key: v for key, v in config.items() if key != _IF_TRANSFORMER})
                if self.has_transformer and _IF_TRANSFORMER in config:
                    layers.append(config[_IF_TRANSFORMER])
        return layers + self.overrides

    @property
    def depends_on_backbone(self) -> bool:
        return any(_IF_TRANSFORMER in config for _, config in self.configs)

    def merged(self, packaged: bool = True) -> Settings:
        return reduce(merge, self.layers(packaged), {})

    @property
    def fingerprint(self) -> str:
        """The same for the same command, though a config's content may have changed."""
        return json.dumps([self.name, self.overrides], default=str)

    def path(self, key: str) -> Path | None:
        if (value := self.merged().get(key)) == "":
            raise BadValue(f"{key} is empty: give a path")
        return None if value is None else Path(str(value)).expanduser()

    def checkpoint(self) -> Path | None:
        """The one to resume from."""
        if (folder := self.path("run_dir")) and (folder / paths.CHECKPOINT).exists():
            return folder / paths.CHECKPOINT
        if (named := self.path("ckpt_path")) and not named.is_file():
            raise MissingFile(f"there is no checkpoint {named}")
        return named

    def check(self) -> None:
        """Find the mistakes that show without torch, which takes seconds to import."""
        for _, config in self.configs:
            if not isinstance(section := config.get(_IF_TRANSFORMER, {}), Mapping):
                raise BadValue(f"{_IF_TRANSFORMER} must hold settings, got {section!r:.80}")
        if self.prints_config or self.help_words:
            return
        resumes = self.checkpoint() is not None
        settings = self.merged(packaged=not resumes)
        for where, bounds in _LIMITS.items():
            for section in _sections(settings, where):
                for name, limit in bounds.items():
                    if str(section.get(name)).isdigit() and int(section[name]) > limit:
                        limits.check_sizes(limit, **{f"{where}.{name}": int(section[name])})
        for data in _sections(settings, "data"):
            for key in ("root", "val_root"):
                if isinstance(data.get(key), str) and f"data.{key}" not in self.objects:
                    paths.as_root(data[key])
        for model in _sections(settings, "model"):
            if isinstance(model.get("pretrained"), str) and not resumes:
                paths.check_model_file(model["pretrained"])


def _sections(settings: Settings, where: str) -> list[Mapping[str, Any]]:
    found: Any = settings
    for key in where.split("."):
        found = found.get(key) if isinstance(found, Mapping) else None
    return [section for section in as_list(found) if isinstance(section, Mapping)]


def _value(flag: str, text: str) -> Any:
    """Other text stays text, and the parser converts it to its setting's type."""
    if flag in ("--model", "--data", "--trainer") and text.endswith((".yaml", ".yml")):
        return read_config(find_config(text))
    if text == "null" or text.startswith("{"):
        return parse(text, f"{flag} {text[:80]}")
    if text.startswith("["):
        with suppress(BadValue):  # a pattern of file names
            return parse(text, flag)
    return text
