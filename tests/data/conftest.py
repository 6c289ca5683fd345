import socket

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """Empty caches, and no host but loopback."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
    monkeypatch.setenv("NTJAX_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"looked up {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


@pytest.fixture
def put(tmp_path):
    """Save a picture under `tmp_path`; by default 32 px of noise."""
    random = np.random.default_rng(0)

    def save(name, image=None, **options):
        image = random.integers(0, 256, (32, 32, 3), np.uint8) if image is None else image
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
        return path

    return save


@pytest.fixture
def batches(tmp_path):
    """CIFAR-10's layout, with 12 demo images in each file."""
    from ntjax.data import cifar, load

    folder = tmp_path / cifar.FOLDER
    folder.mkdir()
    for split, names in cifar.FILES.items():
        data = load("demo", split)
        for number, name in enumerate(names):
            batch = data.read(np.arange(12) + 12 * number)
            records = np.c_[batch.labels, batch.images.transpose(0, 3, 1, 2).reshape(12, -1)]
            records.astype(np.uint8).tofile(folder / name)
    return folder
