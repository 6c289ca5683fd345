"""Image folders: which files count, their labels, and the names of their outputs."""

import itertools
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from ntjax.data.classes import Classes, fold
from ntjax.data.dataset import Batch, Dataset, Shape
from ntjax.data.pictures import decode_batch, explain, shown_size
from ntjax.errors import UsageError, choose, require
from ntjax.storage import digest, file_digest

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k"),
    *(".heic", ".heif", ".jxl", ".tga"),  # unreadable, but users should hear that these were skipped
)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_VALIDATION = ("validation", "val", "valid")
_SPLITS = ("train", "test", *_VALIDATION)
_MAX_STEM_BYTES = 220  # of a file name's 255, which leaves room for suffixes and scratch names


@dataclass(frozen=True)
class Files:
    root: Path
    paths: list[str]
    names: list[str]
    labels: np.ndarray
    shape: Shape

    def read(self, indices: np.ndarray) -> Batch:
        files = [self.root / self.paths[i] for i in indices]
        sources, names = [_printable(self.paths[i]) for i in indices], [self.names[i] for i in indices]
        return decode_batch(files, self.shape, self.labels[indices], indices, sources, names)

    def read_labels(self, indices: np.ndarray) -> np.ndarray:
        return self.labels[indices]

    def fingerprint(self, indices: np.ndarray) -> str:
        files = [(self.paths[i], self.names[i], _content(self.root / self.paths[i])) for i in indices]
        return digest(self.labels[indices], files)


def read(path: Path, split: str, name: str, classes: Classes, shape: Shape | None) -> Dataset:
    """Without a `shape`, the images must agree on one."""
    if path.is_dir():
        root = _split_folder(path, split, classes)
        paths = list(_walk(root))
    else:
        root, paths = path.parent, [path.name] if path.name.lower().endswith(_SUFFIXES) else []
    require(paths, f"There are no images in {path}. Set data.path to images, or to CIFAR-10's binary (.bin) batches.")
    labels = _labels(paths, classes)
    source = Files(root, paths, _output_names(paths), labels, shape or _common_shape(root, paths))
    return Dataset(name, source.shape, classes.names, bool(labels[0] >= 0), source, np.arange(len(paths), dtype="i8"))


def _entries(folder: Path) -> list[os.DirEntry]:
    visible = (e for e in os.scandir(folder) if not e.name.startswith(".") and e.name not in _SYSTEM_FOLDERS)
    return sorted(visible, key=lambda entry: os.fsencode(entry.name))


def _is_folder(entry: os.DirEntry) -> bool:
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()  # `Path` copes with a link to itself


def _split_folder(path: Path, split: str, classes: Classes) -> Path:
    """`path/split` if the subfolders are all splits, or else `path`."""
    folders = {fold(entry.name): entry.name for entry in _entries(path) if _is_folder(entry)}
    if not folders or not all(folder in _SPLITS and folder not in classes.lookup for folder in folders):
        choose("data.split", split, _SPLITS)
        return path
    if split in _VALIDATION and split not in folders:
        split = next((name for name in _VALIDATION if name in folders), split)
    return path / folders[choose("data.split", split, folders)]


def _walk(folder: Path, prefix: str = "", ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Relative paths in sorted order. Links are followed, unless they lead back up."""
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*ancestors, real))
        elif entry.name.lower().endswith(_SUFFIXES):
            yield prefix + entry.name


def _labels(paths: Sequence[str], classes: Classes) -> np.ndarray:
    loose = [path for path in paths if "/" not in path]
    if len(loose) == len(paths):
        return np.full(len(paths), -1, np.int32)
    if loose:
        raise UsageError(
            f"data.path has class folders and also loose images, such as {_printable(loose[0])!r}. "
            "Put every image in a class folder, or none."
        )
    folders = [path.partition("/")[0] for path in paths]
    try:
        labels = {folder: classes.index(folder) for folder in dict.fromkeys(folders)}
    except UsageError as error:
        raise UsageError(f"{error}\nEach subfolder of data.path is read as a class.") from None
    return np.array([labels[folder] for folder in folders], np.int32)


def _output_names(paths: Sequence[str]) -> list[str]:
    """PNG paths that differ from each other, and from every folder, on any file system."""
    texts = [os.fsencode(path).decode(errors="replace") for path in paths]
    folders = map(PurePosixPath, {posixpath.dirname(text) for text in texts})
    taken = {fold(str(parent)) for folder in folders for parent in (folder, *folder.parents)}
    names = [""] * len(paths)
    for i in sorted(range(len(paths)), key=lambda i: not texts[i].endswith(".png")):  # PNGs choose first
        folder, slash, file = texts[i].rpartition("/")
        stem, _, suffix = file.rpartition(".")
        stem = folder + slash + stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        tags = itertools.chain(["", f".{suffix}"], map(".{}".format, itertools.count(2)))
        names[i] = next(name for tag in tags if fold(name := f"{stem}{tag}.png") not in taken)
        taken.add(fold(names[i]))
    return names


def _common_shape(root: Path, paths: Sequence[str]) -> Shape:
    sizes: dict[tuple[int, int], str] = {}
    fault = ""
    for path in paths:
        try:
            sizes.setdefault(shown_size(root / path), path)
        except Exception as error:  # `read` skips and names it
            fault = f"{_printable(path)}: {explain(error)}"
        if len(sizes) > 1:
            both = " and ".join(f"{_printable(name)} is {width}x{height}" for (height, width), name in sizes.items())
            raise UsageError(f"The images differ in size: {both}. Set data.size to the side that the models take.")
    require(sizes, f"No image in {root} can be read. {fault}")
    return (*next(iter(sizes)), 3)


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _content(path: Path) -> str:
    return file_digest(path) if path.is_file() and os.access(path, os.R_OK) else ""
