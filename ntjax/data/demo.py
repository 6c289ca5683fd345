"""The bundled sample of CIFAR-10. Each split is one lossless WebP sheet, with its labels in a JSON file."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from ntjax.data import cifar
from ntjax.data.arrays import Arrays
from ntjax.data.cifar import SIDE
from ntjax.data.classes import CIFAR10
from ntjax.data.dataset import Dataset
from ntjax.errors import choose, require
from ntjax.storage import ASSETS, whole_file, write_text

COUNTS = {"test": 500, "train": 1000}
_COLUMNS = 20


def read(split: str, folder: Path = ASSETS / "demo") -> Dataset:
    with Image.open(folder / f"{choose('data.split', split, COUNTS)}.webp") as sheet:
        images = np.asarray(sheet).reshape(-1, SIDE, _COLUMNS, SIDE, 3).swapaxes(1, 2).reshape(-1, SIDE, SIDE, 3)
    labels = np.array(json.loads((folder / f"{split}_labels.json").read_text()), np.int32)
    return Arrays(images, labels, CIFAR10, f"{split}/").dataset("demo")


def write(source_path: str | Path, target_dir: str | Path) -> None:
    """Make the demo's files from the first images of CIFAR-10's binary batches."""
    for split, count in COUNTS.items():
        files = cifar.find(Path(source_path).expanduser(), split)
        require(files, f"{source_path} holds no CIFAR-10 batches. Give the folder {cifar.FOLDER}.")
        data = cifar.read(files, split)
        require(len(data) >= count, f"The demo needs {count} {split} images, but {source_path} has {len(data)}.")
        batch = data.read(np.arange(count))
        sheet = batch.images.reshape(-1, _COLUMNS, SIDE, SIDE, 3).swapaxes(1, 2).reshape(-1, _COLUMNS * SIDE, 3)
        with whole_file(Path(target_dir, f"{split}.webp")) as scratch:
            Image.fromarray(sheet).save(scratch, "WEBP", lossless=True)
        write_text(Path(target_dir, f"{split}_labels.json"), json.dumps(batch.labels.tolist()) + "\n")
