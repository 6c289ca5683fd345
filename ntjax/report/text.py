"""The closing table of a run."""

from collections.abc import Sequence
from typing import Any


def rate(count: int, total: int) -> str:
    return f"{100 * count / total:.1f}%" if total else "n/a"


def table(rows: Sequence[Sequence[Any]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


def classifier_accuracy(records: Sequence[dict[str, Any]], split: str) -> str:
    right, examples = (sum(record[split][key] for record in records) for key in ("right", "examples"))
    return f"{rate(right, examples)} of {examples}"


def notes(results: dict[str, Any]) -> list[str]:
    """What a reader must know beside the rates."""
    lines, skipped = [], results["skipped"]
    if not results["labelled"]:
        whose = "first model" if results["setting"] == "score" else "protected model"
        lines.append(f"The images have no labels, so the {whose}'s clean prediction serves as the label.")
    if skipped:
        named = "; ".join(f"{source} ({reason})" for source, reason in skipped[:5])
        lines.append(f"Skipped {len(skipped)} unreadable: {named}{'; ...' * (len(skipped) > 5)}")
    if results["setting"] == "score":
        return lines
    method = results["methods"][results["method"]]
    if method["stalled"]:
        lines.append(f"{method['stalled']} images met a zero or NaN gradient. See `stalled` in examples.csv.")
    if method["total_queries"]:
        controls = sum(other["total_queries"] for other in results["methods"].values()) - method["total_queries"]
        lines.append(
            f"Queries of each remote model: {results['setup_queries']} to set up and {method['total_queries']} to "
            f"attack. Apart from those, {controls} by the controls and {results['judge_calls']} by the judge."
        )
    if classifiers := results.get("classifiers"):
        train, held_out = (classifier_accuracy(classifiers, split) for split in ("train", "held_out"))
        lines.append(f"Transferability classifier's accuracy: {train} in training, {held_out} held out.")
    return lines


def _attack_tables(results: dict[str, Any]) -> list[str]:
    images, eligible, methods, name = (results[key] for key in ("images", "eligible", "methods", "method"))
    shown = [key for key in ("bim", name) if key in methods][name == "bim" :]
    arrow = " → ".join(key.replace("bim", "BIM") for key in shown)
    models = [["model", "role", "clean accuracy", f"fooled, eligible: {arrow}", "fooled, all images"]] + [
        [model["name"], model["role"].removesuffix("s").replace("_", " "), rate(model["clean_right"], images)]
        + [
            " → ".join(rate(methods[key][counts][model["name"]], total) for key in shown)
            for counts, total in (("fooled", eligible), ("fooled_all", images))
        ]
        for model in results["models"]
    ]
    joint = [["method", "joint success", "mean L∞", "mean L2", "mean steps", "mean queries"]] + [
        [key, f"{rate(m['joint'], eligible)} ({m['joint']}/{eligible})", f"{255 * m['mean_linf']:.1f}/255"]
        + [f"{m['mean_l2']:.2f}", f"{m['mean_steps']:.1f}", f"{m['mean_queries']:.1f}"]
        for key, m in methods.items()
    ]
    joint = joint if methods[name]["total_queries"] else [row[:-1] for row in joint]
    answer = f"Joint success: {results['joint']} of {eligible} eligible images, out of {images}."
    return [table(models), table(joint), answer]


def closing_table(results: dict[str, Any]) -> str:
    if results["setting"] == "score":
        rows = [
            [model["name"], *(f"{rate(model[key], results['images'])} ({model[key]})" for key in ("right", "fooled"))]
            for model in results["models"]
        ]
        blocks = [table([[f"on {results['images']} images", "right", "fooled"], *rows])]
    else:
        blocks = _attack_tables(results)
    return "\n".join(["\n\n".join(blocks), *notes(results)])
