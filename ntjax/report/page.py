"""`report.html`: one page that needs no other file. It shows a fixed number of images, however many were attacked."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ntjax.report import text

ACCENT, MUTED = "#1f6fb2", "#9aa5b1"
_THUMBNAIL = 160


def wilson(count: int, total: int) -> tuple[float, float]:
    """Wilson's 95% interval of a rate."""
    z = 1.96
    spread = z * math.sqrt(count * (total - count) / max(total, 1) + z * z / 4)
    low, high = ((count + z * z / 2 + sign * spread) / (total + z * z) for sign in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def _embedded(png: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _picture(pixels: np.ndarray) -> str:
    image, png = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(png, "PNG")
    return _embedded(png)


def _chart(figure: Figure) -> str:
    figure.axes[0].spines[["top", "right"]].set_visible(False)
    figure.savefig(png := io.BytesIO(), dpi=130)
    return _embedded(png)


def _joint_chart(results: dict[str, Any]) -> str:
    methods, total = results["methods"], results["eligible"]
    rates = np.array([100 * method["joint"] / total for method in methods.values()])
    intervals = 100 * np.array([wilson(method["joint"], total) for method in methods.values()])
    figure = Figure((7, 0.7 + 0.4 * len(methods)), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(methods), rates, xerr=abs(intervals.T - rates), color=[ACCENT] + [MUTED] * len(methods), capsize=3)
    axes.set(xlim=(0, 101), xlabel="Joint success (%), with 95% intervals")
    axes.invert_yaxis()
    return _chart(figure)


def _query_chart(results: dict[str, Any]) -> str:
    figure, cap = Figure((7, 3), layout="constrained"), results["options"]["queries"]
    axes = figure.subplots()
    for name, method in results["methods"].items():
        if method["total_queries"]:
            queries, joint = np.array([(0, 0), *method["joint_within_queries"], (cap, method["joint"])]).T
            colour = ACCENT if name == results["method"] else MUTED
            axes.step(queries, 100 * joint / results["eligible"], where="post", label=name, color=colour)
    axes.set(xlabel="Queries for each image", ylabel="Joint success (%)", ylim=(0, 101), xlim=(0, cap))
    axes.legend(frameon=False, loc="lower right")
    return _chart(figure)


def _exhibit(folder: Path, row: dict[str, Any], method: str) -> dict[str, Any]:
    clean, example = (
        np.asarray(Image.open(path)) for path in (folder / row["clean"], folder / "images" / row["image"])
    )
    delta = example.astype(np.float32) - clean
    magnified = (127.5 + delta * 127.5 / max(np.abs(delta).max(), 1)).astype(np.uint8)
    pictures = {"clean": clean, "perturbation, magnified": magnified, "example": example}
    return row | row["methods"][method] | {"pictures": {name: _picture(p) for name, p in pictures.items()}}


def render(folder: Path, results: dict[str, Any]) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ntjax.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    names, method = results["class_names"], results["methods"][results["method"]]
    page = environment.get_template("report.html").render(
        r=results,
        method=method,
        rate=text.rate,
        interval=lambda count: "{:.1%} to {:.1%}".format(*wilson(count, results["eligible"])),
        class_name=lambda label: names[int(label)] if int(label) < len(names) else label,
        notes=text.notes(results),
        joint_chart=results["eligible"] and _joint_chart(results),
        query_chart=results["eligible"] and method["total_queries"] and _query_chart(results),
        gallery=[_exhibit(folder, row, results["method"]) for row in results["gallery"]],
    )
    return page.encode(errors="backslashreplace")  # A file's name need not be valid UTF-8.
