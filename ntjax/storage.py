"""Where ntjax keeps files, how it writes them whole, and how it names them by content."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ASSETS = Path(__file__).parent / "assets"


def cache_dir() -> Path:
    """The folder for compiled code, prepared data and trained models: `$NTJAX_CACHE`, or `~/.cache/ntjax`."""
    return Path(os.environ.get("NTJAX_CACHE", "~/.cache/ntjax")).expanduser().absolute()


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the name `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def digest(*parts: Any) -> str:
    """A short hash of arrays, bytes and JSON values."""
    hashed = hashlib.sha256()
    for part in parts:
        data = part.tobytes() if hasattr(part, "tobytes") else part
        hashed.update(data if isinstance(data, bytes) else json.dumps(data, sort_keys=True, default=str).encode())
    return hashed.hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
