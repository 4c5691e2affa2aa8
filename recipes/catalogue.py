"""The packaged configs."""

from importlib.resources import files
from pathlib import Path


def packaged() -> dict[str, Path]:
    folder = Path(str(files("recipes.configs")))
    paths = sorted(folder.rglob("*.yaml"))
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def find_config(name: str) -> Path:
    """A file, or else a packaged config."""
    path, configs = Path(name).expanduser(), packaged()
    if path.is_file():
        return path
    if name.removesuffix(".yaml") not in configs:
        raise FileNotFoundError(
            f"there is no config file {name}, and `layerwise configs` lists none of that name"
        )
    return configs[name.removesuffix(".yaml")]


def print_configs() -> None:
    for name, path in packaged().items():
        summary = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<28} {summary}")
