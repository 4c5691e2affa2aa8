"""Open a checkpoint as data: checksums first, then only tensors and plain values."""

import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import fsspec
import torch

from toolkit.errors import BadValue, MissingFile

Source = Path | IO[bytes]


class CheckedCheckpoint(dict):
    """A checkpoint that is verified and migrated, so the mixin's hook does neither again."""


class UnsafeCheckpoint(BadValue, pickle.UnpicklingError):
    """The error for a file that could run code. It is also of the type that torch raises."""


def local_source(checkpoint: str | Path | IO[bytes]) -> Source:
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


def verify_checksums(source: Source) -> None:
    """Verify the CRC of each record in a checkpoint, which torch writes but never checks."""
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


def load_checkpoint(source: Source, *, mmap: bool = True, trusted: bool = False) -> dict[str, Any]:
    """Verify and load a checkpoint. With `mmap`, the file must outlast its tensors."""
    verify_checksums(source)
    name, mmap = name_of(source), mmap and isinstance(source, Path) and zipfile.is_zipfile(source)
    try:
        checkpoint = torch.load(source, map_location="cpu", weights_only=not trusted, mmap=mmap)
    except (PermissionError, ImportError):
        raise
    except Exception as error:  # unpickling raises many kinds on damaged input
        if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
            raise UnsafeCheckpoint(
                f"{name} holds objects other than tensors and plain values, and loading them could "
                "run code. If you trust it, give load_from_checkpoint weights_only=False"
            ) from error
        raise BadValue(f"{name} is damaged, or is not a checkpoint ({error!r:.100})") from error
    if not isinstance(source, Path):
        source.seek(0)
    if not isinstance(checkpoint, dict):
        raise BadValue(f"{name} is not a checkpoint")
    return checkpoint
