"""A checkpoint is a folder with `checkpoint.json`, which says what is trained, and orbax's numbered steps."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from ntjax.errors import UsageError, require
from ntjax.storage import claim, read_versioned

FORMAT = 1
MANIFEST = "checkpoint.json"


class Checkpoints:
    def __init__(self, folder: Path, read_only: bool = False) -> None:
        import orbax.checkpoint as ocp  # It takes a second to import, which most runs can save.

        self._folder, self._args = folder, ocp.args
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, read_only=read_only, create=not read_only, cleanup_tmp_directories=not read_only
        )
        self._manager = ocp.CheckpointManager(folder.absolute() / "steps", options=options)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: Any) -> None:
        self._manager.save(step, args=self._args.PyTreeSave(state), force=True)

    def restore(self, like: Any) -> Any:
        """The latest step's values for the parts of the state that are in `like`, placed as those are."""
        from orbax.checkpoint import checkpoint_utils

        placement = checkpoint_utils.construct_restore_args(like)
        try:
            args = self._args.PyTreeRestore(like, placement, partial_restore=True)
            return self._manager.restore(self.latest_step(), args=args)
        except Exception as error:  # orbax and tensorstore raise many kinds, down to a bare Exception.
            raise UsageError(f"The checkpoint in {self._folder} is corrupt. Delete it to train again.") from error

    def close(self) -> None:
        self._manager.close()


@contextlib.contextmanager
def writing(folder: Path, manifest: dict[str, Any]) -> Iterator[Checkpoints]:
    """Open a folder to train in. It must be new, or hold this same training."""
    with (
        claim(folder, MANIFEST, {"format": FORMAT, **manifest}, jax.process_index()),
        contextlib.closing(Checkpoints(folder)) as checkpoints,
    ):
        yield checkpoints


def read_manifest(folder: Path) -> dict[str, Any]:
    require((folder / MANIFEST).is_file(), f"{folder} is not an ntjax checkpoint: it has no {MANIFEST}.")
    return read_versioned(folder / MANIFEST, FORMAT)


def is_finished(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / "steps" / str(read_manifest(folder)["steps"])).is_dir()


def read(folder: Path, like: Any) -> Any:
    require(is_finished(folder), f"The training in {folder} is unfinished. Run its command again to finish it.")
    placement = jax.device_put(0, jax.local_devices()[0]).sharding
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement), like)
    with contextlib.closing(Checkpoints(folder, read_only=True)) as checkpoints:
        return jax.device_get(checkpoints.restore(shapes))
