"""The packaged configs."""

from importlib.resources import files
from pathlib import Path

from toolkit.errors import MissingFile

# When a release changes what a packaged config trains, this rises, and the config as it was goes
# into superseded/N. A run of edition N keeps reading it there, so that its old command resumes it.
EDITION = 2
_SUPERSEDED = "superseded"


def packaged(edition: int = EDITION) -> dict[str, Path]:
    root = Path(str(files("recipes.configs")))
    earlier = [root / _SUPERSEDED / str(number) for number in range(EDITION - 1, edition - 1, -1)]
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for folder in (root, *earlier)
        for path in sorted(folder.rglob("*.yaml"))
        if _SUPERSEDED not in path.relative_to(folder).parts
    }


def find_config(name: str, edition: int = EDITION) -> Path:
    """A file, or else a packaged config."""
    path, configs = Path(name).expanduser(), packaged(edition)
    if path.is_file():
        # A packaged one may be given by its path too.
        same = (known for known, now in packaged().items() if now.samefile(path))
        return configs.get(next(same, ""), path) if edition < EDITION else path
    if name.removesuffix(".yaml") not in configs:
        raise MissingFile(
            f"there is no config file {name}, and `layerwise configs` lists none of that name"
        )
    return configs[name.removesuffix(".yaml")]


def summaries() -> dict[str, str]:
    """Each packaged config's first line."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in packaged().items()}
    return {name: text.partition("\n")[0].removeprefix("# ") for name, text in texts.items()}


def print_configs() -> None:
    for name, summary in summaries().items():
        print(f"{name:<28} {summary}")
