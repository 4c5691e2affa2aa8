"""Open a checkpoint as data: checksums first, then tensors and plain values, then its format."""

import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import fsspec
import torch

from toolkit.errors import BadValue, MissingFile

# Of checkpoints and exports. Those of format 1 carry no number. See docs/files.md.
FORMAT, FORMAT_KEY = 2, "layerwise_format"

Source = Path | IO[bytes]


def fetched(checkpoint: str | Path | IO[bytes]) -> Source:
    """A path or a file that can be read twice. An address is downloaded once."""
    if not isinstance(checkpoint, str | Path):
        return checkpoint
    if "://" not in str(checkpoint):
        return Path(checkpoint).expanduser()
    with fsspec.open(checkpoint, "rb") as file:
        return io.BytesIO(file.read())


def is_trusted(weights_only: bool | None) -> bool:
    """Whether the user has said so, in the call or through torch's variable for it."""
    variable = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower()
    return variable in ("1", "y", "yes", "true") if weights_only is None else not weights_only


def name_of(source: Source) -> str:
    return str(source) if isinstance(source, Path) else "the checkpoint"


def check_format(number: Any, name: str) -> None:
    if type(number) is not int or number < 1:
        raise BadValue(f"{name} is damaged: its format number is not a positive whole number")
    if number > FORMAT:
        raise BadValue(
            f"{name} has format {number}, from a newer release, and this one reads formats up to "
            f"{FORMAT}: upgrade layerwise"
        )


def verify_checksums(source: Source) -> None:
    """torch writes a CRC for each record of its zip archive, but does not check them."""
    if isinstance(source, Path) and not source.is_file():
        raise MissingFile(f"there is no checkpoint {source}")
    try:
        if not zipfile.is_zipfile(source):
            return  # torch's format from before 1.6, or nothing that will load
        with zipfile.ZipFile(source) as archive:
            for record in archive.infolist():
                # A small compressed file could fill the memory.
                if record.compress_type != zipfile.ZIP_STORED:
                    raise zipfile.BadZipFile(f"{record.filename} is compressed")
                if record.CRC:  # torch can be told to write none
                    with archive.open(record) as content:
                        while content.read(1 << 22):
                            pass
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError) as error:
        message = f"{name_of(source)} is damaged, and fails its checksums ({error})"
        raise BadValue(f"{message}: use another copy") from error
    finally:
        if not isinstance(source, Path):
            source.seek(0)


def load_as_data(source: Source) -> dict[str, Any]:
    verify_checksums(source)
    name, mapped = name_of(source), isinstance(source, Path) and zipfile.is_zipfile(source)
    try:
        checkpoint = torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
    except PermissionError:
        raise
    except Exception as error:  # unpickling raises many kinds on damaged input
        if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
            raise UnsafeCheckpoint(
                f"{name} holds objects other than tensors and plain values, and loading them could "
                "run code. If you trust it, give load_from_checkpoint weights_only=False"
            ) from error
        raise BadValue(f"{name} is damaged, or is not a checkpoint") from error
    if not isinstance(source, Path):
        source.seek(0)
    if not isinstance(checkpoint, dict):
        raise BadValue(f"{name} is not a checkpoint")
    check_format(checkpoint.get(FORMAT_KEY, 1), name)
    return checkpoint


class UnsafeCheckpoint(BadValue, pickle.UnpicklingError):
    """Also what torch raises for such a file."""
