"""Runs that are killed, interrupted, or spread over devices and processes."""

import csv
import signal
import socket
import time

import jax
import numpy as np
import pytest

from ntjax.training import checkpoints, supervised

ATTACK = "--config.data.limit=90", "--config.batch_size=2", "--config.protected=vgg11_narrow", "--config.controls=false"
TRAIN = "--config=train.py", "--config.model=vgg6_narrow", "--config.test_split="


def wait_for(folder, pattern, process):
    deadline = time.monotonic() + 300
    while not any(folder.glob(pattern)):
        assert process.poll() is None and time.monotonic() < deadline, process.stdout.read()
        time.sleep(0.005)


def finish(*processes):
    for process in processes:
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0, output


def verdicts(folder):
    return [
        (row["source"], row["verdict"]) for row in csv.DictReader((folder / "examples.csv").read_text().splitlines())
    ]


def test_a_stopped_attack_resumes_with_each_image_exactly_once(spawn, command, tmp_path):
    flags = *ATTACK, "--config.method=rlfe", "--config.random_start", "--workdir=a"
    for stop, part in ((signal.SIGINT, "*00.jsonl"), (signal.SIGKILL, "*32.jsonl")):
        wait_for(tmp_path, f"a/parts/{part}", process := spawn(*flags))
        process.send_signal(stop)
        output = process.communicate()[0]
        assert process.returncode != 0 and "Traceback" not in output
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("a/parts/*.jsonl")}
    command(*flags)
    command(*flags, "--workdir=b")
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert (tmp_path / "a/examples.csv").read_text() == (tmp_path / "b/examples.csv").read_text()


def test_killed_training_ends_with_the_weights_of_an_unbroken_run(spawn, command, tmp_path):
    flags = *TRAIN, "--config.batch_size=8", "--config.epochs=5", "--config.learning_rate=0.02", "--workdir=a"
    wait_for(tmp_path, "a/steps/200", process := spawn(*flags))
    process.kill()
    process.wait()
    assert not checkpoints.is_finished(tmp_path / "a")
    command(*flags)
    command(*flags, "--workdir=b")
    jax.tree.map(np.testing.assert_array_equal, *(supervised.read_checkpoint(tmp_path / name)[1] for name in "ab"))


@pytest.fixture(params=["devices", "processes"])
def on_two(request, spawn):
    def run(*flags):
        if request.param == "devices":
            return finish(spawn(*flags, JAX_NUM_CPU_DEVICES="2"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        return finish(*(spawn(*flags, f"--config.distributed=127.0.0.1:{port},2,{index}") for index in range(2)))

    return run


def test_two_give_one_devices_verdicts(on_two, command, tmp_path):
    flags = *ATTACK, "--config.batch_size=3", "--config.data.limit=19"
    on_two(*flags, "--workdir=two")
    command(*flags, "--workdir=one")
    assert verdicts(tmp_path / "two") == verdicts(tmp_path / "one") and len(verdicts(tmp_path / "one")) == 19


def test_two_give_one_devices_training_loss(on_two, command, tmp_path):
    flags = (
        *TRAIN,
        "--config.batch_size=15",
        "--config.epochs=1",
        "--config.data.limit=60",
        "--config.learning_rate=0.01",
    )
    on_two(*flags, "--workdir=two")
    command(*flags, "--workdir=one")
    one, two = (checkpoints.read(tmp_path / name, {"loss": np.float32(0)})["loss"] for name in ("one", "two"))
    assert float(one) == pytest.approx(float(two), rel=1e-4)
