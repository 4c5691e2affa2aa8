"""The parser's input: a stored run's settings first, and then the user's arguments."""

import os
from pathlib import Path
from typing import Any

from recipes.config import spelling
from recipes.config.arguments import IF_TRANSFORMER, Arguments, Layer
from recipes.config.keys import Settings, leaves, without
from recipes.config.stored_run import StoredRun, inherited_settings
from recipes.data import ImageData
from recipes.support.paths import checkpoint_stamp, local_path


class Request:
    """Finds the run that the arguments lead to, and which class of data they describe."""

    def __init__(self, arguments: Arguments, data_class: type) -> None:
        self.arguments, self._default_data_class = arguments, data_class
        self.stored: StoredRun | None = None
        self.has_transformer = False
        self._checkpoint: dict[str, Any] | None = None
        self._inherited: Settings = {}
        self._place: tuple[Path | None, Path | None] = None, None  # the folder and the checkpoint
        self.stamp: str | None = None  # of the folder's checkpoint, as it was read
        if not arguments.wants_help:
            arguments.check_limits()
            given = arguments.given()
            folder, named = (
                given.get(key, os.environ.get(arguments.variable(key)))
                for key in ("run_dir", "ckpt_path")
            )
            self.look_for_run(None if folder is None else local_path(folder, "run_dir"), named)
        named = (dict(leaves(self._inherited)) | arguments.given()).get("data.class_path")
        has_object = "data" in arguments.objects
        asks_about_one = any(flag.startswith("--data.help") for flag in arguments.flags)
        self.names_data_class = has_object or named is not None or asks_about_one
        kind = spelling.find_class(str(named)) if named else data_class
        self.has_image_data = (
            isinstance(kind, type) and issubclass(kind, ImageData) and not has_object
        )

    def look_for_run(self, folder: Path | None, ckpt_path: Any) -> bool:
        """Read the run in this folder or checkpoint. Return whether that adds any settings."""
        arguments = self.arguments
        stamp = checkpoint_stamp(folder) if folder else None
        path = arguments.checkpoint(folder, ckpt_path)
        if (folder, path) == self._place:
            return False
        if path != self._place[1]:
            self.stored, self._checkpoint = (
                StoredRun.read(path, arguments.is_for_fit) if path else (None, None)
            )
        if self.stored:
            self.has_transformer = self.stored.has_transformer
        self._inherited = inherited_settings(
            arguments, self.stored, folder, self._default_data_class
        )
        self._place, self.stamp = (folder, path), stamp
        return bool(self.stored or self._inherited)

    def take_checkpoint(self) -> dict[str, Any] | None:
        """Hand over the stored run's checkpoint, so that it is not kept in memory here."""
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    @property
    def depends_on_backbone(self) -> bool:
        """Whether a config has settings for a transformer, and no stored run says if it is one."""
        return not self.stored and bool(self._places_of_if_transformer())

    def _places_of_if_transformer(self) -> list[int]:
        configs = enumerate(self.arguments.configs)
        return [place for place, config in configs if IF_TRANSFORMER in config.settings]

    def _layers(self) -> list[Layer]:
        """The user's layers. A run that goes on skips a packaged config, which may have changed."""
        layers = []
        for layer in self.arguments.layers(not self._inherited, self.has_transformer):
            is_replaced = "data" in self.arguments.objects and not layer.is_option
            if is_replaced or (layer.packaged and not self.has_image_data):
                layer = layer._replace(settings=without(layer.settings, ["data"]))
            layers.append(layer)
        return layers

    def words(self, for_backbone: bool = False) -> list[str]:
        """The words for the parser. Those before the subcommand lose to environment variables.

        With `for_backbone`, they leave out the user's optimization, which may be a transformer's.
        """
        first, name = [self._inherited], self.arguments.subcommand
        if "data" in self.arguments.objects:
            first = [without(self._inherited, ["data"])]
        elif self.names_data_class:  # for the sections that name none
            kind = self._default_data_class
            first.insert(0, {"data": {"class_path": f"{kind.__module__}.{kind.__qualname__}"}})
        configs = [{name: one} if name else one for one in first if one]
        words = [f"--config={spelling.as_text(config)}" for config in configs]
        words += [name] if name else []
        layers = self._layers()
        if for_backbone:
            first_later = 1 + max(self._places_of_if_transformer())
            layers[first_later:] = map(_without_optimization, layers[first_later:])
        return [*words, *spelling.words_for(layers, self._inherited, self.has_image_data)]

    def view_edits(self, parsed_views: list[Settings] | None) -> list[str]:
        """More words, for options such as `data.views.grey` that change the parsed views."""
        return spelling.edited_views(parsed_views, self._layers()) if self.has_image_data else []

    def typical_words(self) -> list[str]:
        """The words for the quickstart with this run's method."""
        method = (dict(leaves(self._inherited)) | self.arguments.given()).get("model.class_path")
        words = [self.arguments.subcommand, "--config=quickstart", method and f"--model={method}"]
        return Request(Arguments.from_words(list(filter(None, words))), ImageData).words()


def _without_optimization(layer: Layer) -> Layer:
    keys = [key.removesuffix(".class_path") for key, _ in leaves(layer.settings)]
    keys = [key for key in keys if key.startswith("model.optimization.")]
    return layer._replace(settings=without(layer.settings, ["model.optimization", *keys]))
