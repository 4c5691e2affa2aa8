"""`layerwise export`: weights that stock torchvision or timm can load."""

from contextlib import ExitStack
from pathlib import Path

from recipes.encoder import Encoder
from recipes.encoder.stored import EXPORT_CONFIG, EXPORT_WEIGHTS, StoredEncoder
from toolkit.errors import ExistingFile
from toolkit.support.files import whole_file


def export(checkpoint: str | Path, folder: str | Path) -> None:
    """Write `model.safetensors` and `config.json`, both or neither. Neither may exist yet."""
    folder = Path(folder).expanduser()
    weights, config = folder / EXPORT_WEIGHTS, folder / EXPORT_CONFIG
    for path in (weights, config):
        if path.exists():
            raise ExistingFile(f"{path} exists already: remove it or choose another folder")
    stored = StoredEncoder.read(checkpoint)
    if not stored.architecture.is_own:
        Encoder.from_stored(stored)  # so that what is written is known to load
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as files:
        for name, content in stored.as_export().items():
            file = files.enter_context(whole_file(folder / name))
            file.write(content)
            file.flush()
    print(f"Wrote {weights} and {config}")
