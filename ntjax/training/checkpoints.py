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


def _cause(error: Exception) -> str:
    """The end of tensorstore's chain of reasons, such as "No space left on device"."""
    return str(error).strip().partition("\n")[0].partition(" [")[0].rpartition(": ")[2] or type(error).__name__


class Checkpoints:
    def __init__(self, folder: Path, read_only: bool = False) -> None:
        import orbax.checkpoint as ocp  # It takes a second to import, which most runs can save.

        self._folder, self._args = folder, ocp.args
        writes = not read_only  # orbax's own `read_only` logs warnings at every use.
        options = ocp.CheckpointManagerOptions(max_to_keep=1, create=writes, cleanup_tmp_directories=writes)
        self._manager = ocp.CheckpointManager(folder.absolute() / "steps", options=options)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: Any) -> None:
        """Start to write. The step takes its name only once it is whole, and the last one is kept until then."""
        with self._explaining_failed_writes():
            self._manager.save(step, args=self._args.PyTreeSave(state), force=True)

    def restore(self, like: Any) -> Any:
        """The latest step's values for the parts of the state that are in `like`, placed as those are."""
        from orbax.checkpoint import checkpoint_utils

        placement = checkpoint_utils.construct_restore_args(like)
        try:
            args = self._args.PyTreeRestore(like, placement, partial_restore=True)
            return self._manager.restore(self.latest_step(), args=args)
        except Exception as error:  # orbax and tensorstore raise many kinds, down to a bare Exception.
            advice = "If it is corrupt, delete it to train again."
            raise UsageError(f"Cannot read the checkpoint in {self._folder}: {_cause(error)}. {advice}") from error

    def close(self) -> None:
        with self._explaining_failed_writes():
            self._manager.close()

    @contextlib.contextmanager
    def _explaining_failed_writes(self) -> Iterator[None]:
        """orbax writes in the background, and raises a failure from the next `save` or from `close`."""
        try:
            yield
        except (OSError, ValueError) as error:
            advice = "Mend that and run again, to go on from the last one."
            raise UsageError(f"Cannot write a checkpoint in {self._folder}: {_cause(error)}. {advice}") from error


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
