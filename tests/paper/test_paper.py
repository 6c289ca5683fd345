import csv
from pathlib import Path

import numpy as np

from ntjax.paper import lime, reproduction


def test_lime_finds_the_cell_that_a_model_reads(rng):
    image = rng.integers(0, 256, (32, 32, 3), np.uint8)

    def logits(pixels):
        return np.stack([pixels[:, 8:12, 20:24].std((1, 2, 3)) / 30, np.ones(len(pixels))], 1)

    weights = np.sort(explanation := lime.explain(logits, image, 0, 256, seed=0), None)
    assert explanation[2, 5] == weights[-1] > 10 * np.abs(weights[:-1]).max()


def test_every_table_and_figure_comes_out_of_the_demo_and_a_rerun_skips_finished_rows(command, monkeypatch):
    monkeypatch.setattr("ntjax.paper.figures.LIME_IMAGES", 2)
    # One small network plays every part that the bundled ones do not, so that little has to be compiled.
    spare = [f"--config.networks.{name}=vgg6_narrow" for name in ("resnet18", "vgg11_bn")]
    absent = ("resnet34", "vgg19_bn", "resnet50_shadow", "densenet121_shadow", "resnet50_robust", "densenet121_robust")
    flags = ["--config=paper/all.py", "--config.data.limit=4", "--workdir=out", "--config.epochs=1", *spare]
    flags += [
        "--config.setup_queries=400",
        "--config.queries=3",
        "--config.tc.model=vgg6_narrow",
        "--config.tc.epochs=1",
    ]
    printed = command(*flags, *(f"--config.networks.{name}=" for name in absent))
    for name, rows in zip(reproduction.EXHIBITS, (6, 9, 3, 6, 6, 10, 2, 5), strict=True):
        lines = list(csv.DictReader(Path(f"out/{name}.csv").read_text().splitlines()))
        assert len(lines) == rows and "Smoke run" in Path(f"out/{name}.md").read_text()
        assert any(not any(cell.startswith("not run") for cell in line.values()) for line in lines)
    assert "not run: no vgg19_bn" in printed and Path("out/figure2.png").exists() and Path("out/figure3.png").exists()
    finished = {path: path.stat().st_mtime_ns for path in Path("out").glob("runs/*/results.json")}
    again = command(*flags, "--config=paper/table2.py")
    assert again.split("Written")[0] in printed and finished == {path: path.stat().st_mtime_ns for path in finished}
