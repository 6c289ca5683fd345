"""Time ntjax beside its peers, on the same weights, images and machine, and print the ratios.

    python -m benchmarks.speed --images cifar-10-batches-bin --models resnet50@r.pt vgg16_bn@v.pt densenet121@d.pt
    python -m benchmarks.speed --data imagenet2012 --images photos --models resnet50 vgg16 densenet121

The first model is attacked and the others protected. Each contender runs in its own process, one after another.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from ntjax import data, runtime
from ntjax.report.text import table

CONTENDERS = ("ntjax", "torchattacks", "foolbox", "pytorch", "pytorch_tuned")
STEPS = 3  # In each timed call, so that a peer's fixed costs are spread.


def seconds(function: Callable[[], Any], repeats: int = 3) -> float:
    """The median time, after one call that compiles."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    runtime.keep_freed_memory()  # The peers get the same allocator settings as ntjax.
    images = data.load(arguments.data, path=arguments.images, limit=arguments.count)
    batch = images.read(range(len(images)))
    if arguments.only == "ntjax":
        from benchmarks import ours

        figures = ours.measure(batch.images, batch.labels, arguments)
    else:
        from benchmarks import peers

        figures = peers.measure(batch.images, batch.labels, arguments)
    return figures | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}


def starts() -> list[list[str]]:
    """The whole demo command, with an empty compilation cache and then a full one."""
    rows = [["Demo, start to finish", "s"]]
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cold", "warm"):
            began, command = time.perf_counter(), [sys.executable, "main.py", f"--workdir={folder}/{name}"]
            subprocess.run(command, env=os.environ | {"NTJAX_CACHE": folder}, check=True, capture_output=True)
            rows.append([name, f"{time.perf_counter() - began:.1f}"])
    return rows


def tables(results: dict[str, Any], names: list[str]) -> list[list[list[str]]]:
    ours, made = results["ntjax"], []
    for key, title in (("step", "Attack step, ms"), ("train", "Training step, ms")):
        timed = {name: result[key] for name, result in results.items() if key in result}
        rows = [
            [name, *(f"{1000 * t:.0f}" for t in (*times, sum(times))), f"{sum(times) / sum(ours[key]):.2f}"]
            for name, times in timed.items()
        ]
        made += [[[title, *names, "sum", "over ntjax"], *rows]] if rows else []
    base = ours["verified"]["adaptive_rlfe"][0]
    verified = [
        [f"{name}, {way}", f"{taken:.1f}", f"{joint}/{eligible}", f"{taken / base:.2f}"]
        for name, result in results.items()
        for way, (taken, joint, eligible) in result.get("verified", {}).items()
    ]
    memory = [[name, str(result["peak_mb"]), str(result.get("device_mb", "-"))] for name, result in results.items()]
    return [*made, [["Verified images", "s", "joint", "over ntjax"], *verified], [["Peak MB", "host", "GPU"], *memory]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="cifar10", choices=("cifar10", "imagenet2012"))
    parser.add_argument("--images", default="", help="CIFAR-10's batches or an image folder")
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--batch", type=int, default=32, help="on a GPU, use 1024 at 32 px and 64 at 224 px")
    parser.add_argument("--count", type=int, default=128, help="images to attack and verify")
    parser.add_argument("--peers", nargs="*", default=CONTENDERS[1:], choices=CONTENDERS[1:])
    parser.add_argument("--compile", action="store_true", help="torch.compile the tuned peer, as is the rule on a GPU")
    parser.add_argument("--skip", nargs="*", default=(), choices=("train", "starts"))
    parser.add_argument("--only", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(measure(arguments)))
        return
    command = [sys.executable, "-m", "benchmarks.speed", *sys.argv[1:], "--only"]
    results = {name: json.loads(subprocess.check_output([*command, name])) for name in ("ntjax", *arguments.peers)}
    made = tables(results, [model.partition("@")[0] for model in arguments.models])
    print(*map(table, made if "starts" in arguments.skip else [*made, starts()]), sep="\n\n")


if __name__ == "__main__":
    main()
