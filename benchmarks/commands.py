"""Time each command, from start to finish, on the demo's networks and on 1 to 10,000 CIFAR-10 images.

python -m benchmarks.commands --images cifar-10-batches-bin
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from ntjax.report.text import table

COMMANDS = {
    "score": "score.py",
    "white-box": "white_box.py --config.controls=False",
    "gray-box": "gray_box.py --config.controls=False",
    "black-box, 5 queries": "black_box.py --config.controls=False --config.queries=5",
    "training, one epoch": "train.py --config.epochs=1 --config.test_split=",
}


def run(arguments: list[str], environment: dict[str, str] | None = None) -> str:
    """The seconds and peak memory of `main.py`, in a new work directory."""
    with tempfile.TemporaryDirectory() as folder:
        began, command = time.perf_counter(), [sys.executable, "main.py", *arguments, f"--workdir={folder}"]
        process = subprocess.Popen(command, env=os.environ | (environment or {}), stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        return "failed" if status else f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss >> 10} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", required=True, help="CIFAR-10's batches")
    parser.add_argument("--counts", nargs="+", type=int, default=(1, 64, 1000, 10_000))
    arguments = parser.parse_args()
    rows = [["Images", *arguments.counts]]
    for name, words in COMMANDS.items():
        flags = [*f"--config={words}".split(), f"--config.data.path={arguments.images}"]
        run([*flags, "--config.data.limit=64"])  # Compiles.
        rows.append([name, *(run([*flags, f"--config.data.limit={count}"]) for count in arguments.counts)])
    print(table(rows))


if __name__ == "__main__":
    main()
