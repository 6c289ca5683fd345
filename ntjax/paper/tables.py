"""Tables 1 to 6: the paper's figure, the paper's method as measured, and ntjax's default, side by side."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ntjax.blackbox.tc import TooFewExamples
from ntjax.paper import published
from ntjax.paper.published import D121, R50, V16, Row
from ntjax.paper.study import NotRun, Results, Study
from ntjax.report.text import classifier_accuracy, rate

Line = dict[str, str]


def _cell(measure: Callable[..., str], *arguments: Any) -> str:
    try:
        return measure(*arguments)
    except NotRun as reason:
        return f"not run: {reason}"
    except TooFewExamples:
        return "not run: too few examples in a category"


def _published(study: Study, row: Row) -> str:
    values = row.imagenet if study.loader.data.name == "imagenet2012" else row.cifar10
    return " / ".join(f"{before:.2f} → {after:.2f}" for before, after in zip(values[::2], values[1::2], strict=True))


def fooled(results: Results, name: str) -> float:
    """A model's rate over all the images, as the paper counts."""
    return 100 * results["methods"][results["method"]]["fooled_all"][name] / results["images"]


def _measured(study: Study, method: str, row: Row) -> str:
    results = study.row(method, row)
    names = [model["name"] for model in results["models"][: 1 + len(row.protected)]]
    before = [f"{fooled(study.baseline(names[0]), name):.1f} → " if method == "rlfe" else "" for name in names]
    rates = " / ".join(f"{start}{fooled(results, name):.1f}" for start, name in zip(before, names, strict=True))
    steps = f", {results['methods'][method]['mean_steps']:.1f} steps" * (method != "rlfe")
    return f"{rates} ({results['joint']}/{results['eligible']}{steps})"


def gradient_table(study: Study, rows: Sequence[Row]) -> Iterator[Line]:
    """Tables 2 to 5."""
    for row in rows:
        yield {
            "Attacked": row.attacked + ", adversarially trained" * (row.attacked in row.protected),
            "Protected": ", ".join(row.protected),
            **({"Shadows": ", ".join(row.shadows)} if row.shadows else {}),
            "Paper: BIM → RLFE": _published(study, row),
            "Measured: BIM → `rlfe`": _cell(_measured, study, "rlfe", row),
            "`adaptive_rlfe`": _cell(_measured, study, "adaptive_rlfe", row),
        }


def _classified(study: Study, assist: str, attacked: str, protected: str, per_class: bool) -> Results:
    """The paper's method at its first try, which is what Table 6 counts."""
    tc = dataclasses.replace(study.options.tc, per_class=per_class)
    extra = {"tc": tc, "setup_queries": study.options.setup_queries, "queries": 1}
    return study.run(
        "tc", extra, "_unified" * (not per_class), attacked=[attacked], protected=[protected], assist=[assist]
    )


def _guided(study: Study, assist: str, attacked: str, protected: str) -> Results:
    extra = {"queries": study.options.queries}
    return study.run("guided", extra, attacked=[attacked], protected=[protected], assist=[assist])


def table_1(study: Study) -> Iterator[Line]:
    def accuracies(*case: Any) -> str:
        records = _classified(study, *case)["classifiers"]
        return " / ".join(classifier_accuracy(records, split) for split in ("train", "held_out"))

    for assist, attacked, protected, *figures in published.TABLE_1:
        for per_class, (train, test) in zip((True, False), figures, strict=True):
            yield {
                "Assist": assist,
                "Attacked": attacked,
                "Protected": protected,
                "Classifier": "label-specific" if per_class else "unified",
                "Paper: train / test": f"{train}% / {test}%",
                "Measured: train / held out": _cell(accuracies, assist, attacked, protected, per_class),
                "`guided`": "needs no classifier",
            }


def table_6(study: Study) -> Iterator[Line]:
    def rates(label: int, run: Callable[[], Results]) -> str:
        results = run()
        counts = results["methods"][results["method"]]["classes"].get(str(label))
        if not counts:
            raise NotRun("no eligible image")
        both = " / ".join(rate(counts["fooled"][name], counts["eligible"]) for name in (D121, V16))
        return f"{both} ({counts['joint']}/{counts['eligible']})"

    runs: dict[str, Callable[[], Results]] = {
        "Measured: BIM": lambda: study.run(
            "bim", None, "_transfer", attacked=[D121], protected=[V16], attacked_shadows=[R50]
        ),
        "Measured: `tc`, one query": lambda: _classified(study, R50, D121, V16, study.options.tc.per_class),
        f"`guided`, up to {study.options.queries} queries": lambda: _guided(study, R50, D121, V16),
    }
    for label, row in enumerate(published.TABLE_6):
        measured = {title: _cell(rates, label, run) for title, run in runs.items()}
        yield {"Class": str(label), "Paper: BIM → TC": _published(study, row)} | measured
