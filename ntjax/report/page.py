"""`report.html`: one page that needs no other file. It shows a fixed number of images, however many were attacked."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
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


def _picture(pixels: np.ndarray) -> str:
    image, png = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(png, "PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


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
        wilson=wilson,
        colour=lambda name: ACCENT if name == results["method"] else MUTED,
        gallery=[_exhibit(folder, row, results["method"]) for row in results["gallery"]],
    )
    return page.encode(errors="backslashreplace")  # A file's name need not be valid UTF-8.
