"""Where ntjax keeps files, how it writes them whole, and how it names them by content."""

import contextlib
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from ntjax.errors import UsageError, require

ASSETS = Path(__file__).parent / "assets"
_LITTER = re.compile(r"\.lock\d+|\.[0-9a-f]{32}\.part|\.DS_Store")


def cache_dir() -> Path:
    """The folder for compiled code, prepared data and trained models: `$NTJAX_CACHE`, or `~/.cache/ntjax`."""
    return Path(os.environ.get("NTJAX_CACHE", "~/.cache/ntjax")).expanduser().absolute()


@contextlib.contextmanager
def whole_file(path: Path, flush: bool = True) -> Iterator[Path]:
    """Yield a scratch path that takes the name `path` only once it is complete and, with `flush`, on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield scratch
        if flush:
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
        if hasattr(part, "tobytes"):
            hashed.update(np.asarray(part).ravel().view(np.uint8).data)
        else:
            hashed.update(part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=str).encode())
    return hashed.hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON record of ntjax's, whose `format` this version must know."""
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format"])
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise UsageError(f"{path} is corrupt, or was not written by ntjax.") from error
    require(version <= newest, f"{path} has format {version}, from a newer ntjax. Upgrade to read it.")
    return record


def _flatten(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


@contextlib.contextmanager
def claim(folder: Path, name: str, identity: dict[str, Any], process: int = 0) -> Iterator[None]:
    """Hold a folder for one job, whose `identity` is kept in its file `name`.

    A folder with another job's work, or with files that are not ntjax's, is refused untouched. So is one in use.
    """

    def check() -> None:
        require(not folder.is_file(), f"{folder} is a file. Choose a folder.")
        others = [path.name for path in folder.glob("*") if not _LITTER.fullmatch(path.name)]
        if name in others:
            old = dict(_flatten(read_versioned(folder / name, identity["format"])))
            new = dict(_flatten(json.loads(json.dumps(identity))))
            changed = ", ".join(key for key in old if key in new and old[key] != new[key])
            require(not changed, f"{folder} holds a run that differs in {changed}. Choose another folder.")
        else:
            require(not others, f"{folder} holds other files, such as {others[:1]}. Choose an empty folder.")

    check()
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / f".lock{process}")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"Another run is using {folder}. Wait for it, or choose another folder.") from None
    try:
        check()
        if not (folder / name).exists():
            write_text(folder / name, json.dumps(identity, indent=1))
        yield
    finally:
        lock.release()
