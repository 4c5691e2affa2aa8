"""The packaged configs."""

from importlib.resources import files
from pathlib import Path

from toolkit.errors import MissingFile

# What our own command adds to a packaged config. A stock LightningCLI has no such keys.
ADDED_SETTINGS = {"quickstart": {"pixel_baseline": True, "trust_ratios": {"every_n_steps": 20}}}


def packaged() -> dict[str, Path]:
    root = Path(str(files("recipes.configs")))
    paths = sorted(root.rglob("*.yaml"))
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in paths}


def find_config(name: str) -> Path:
    """A file, or else a packaged config."""
    if (path := Path(name).expanduser()).is_file():
        return path
    if (known := packaged().get(name.removesuffix(".yaml"))) is None:
        raise MissingFile(
            f"there is no config file {name}, and `layerwise configs` lists none of that name"
        )
    return known


def packaged_name(path: Path) -> str | None:
    return next((name for name, known in packaged().items() if known.samefile(path)), None)


def summaries() -> dict[str, str]:
    """The first line of each packaged config."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in packaged().items()}
    return {name: text.partition("\n")[0].removeprefix("# ") for name, text in texts.items()}


def print_configs() -> None:
    for name, summary in summaries().items():
        print(f"{name:<28} {summary}")
