"""Files that hold a run or an agent: written atomically, versioned, and opened without running any code."""

import os
import pickle
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch

FORMAT_VERSION = 1


def save_checkpoint(contents: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Write tensors and plain values. If the process dies meanwhile, the file that was there stays whole."""
    path = Path(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        partial = Path(folder, path.name)
        with partial.open("wb") as file:
            torch.save({**contents, "format_version": FORMAT_VERSION}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def load_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read what `save_checkpoint` wrote, onto the CPU."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load would read flipped bits without a word.
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum does not match")
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint ({str(error).splitlines()[0]})") from error
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if version is None:
        raise ValueError(f"{path} is not a torchbandit checkpoint: it has no format version")
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, but this torchbandit reads {FORMAT_VERSION}: upgrade it")
    return contents
