"""From the judge's rows to the counts in `results.json`, in memory that does not grow with them."""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np

_AVERAGED = ("linf", "l2", "steps", "queries")


class _Tally:
    """One method's counts."""

    def __init__(self, models: int) -> None:
        self.sums: collections.Counter[str] = collections.Counter()
        self.fooled, self.fooled_all = np.zeros((2, models), int)
        self.by_queries: collections.Counter[int] = collections.Counter()
        self.by_class: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(2 + models, int))

    def add(self, row: dict[str, Any], record: dict[str, Any]) -> None:
        joint = record["verdict"] == "joint"
        self.sums.update(joint_all=int(joint), stalled=int(record["stalled"]))
        self.sums.update(seconds=record["seconds"], total_queries=record["queries"])
        self.fooled_all += record["fooled"]
        if row["eligible"]:
            self.sums.update({"joint": int(joint)} | {name: record[name] for name in _AVERAGED})
            self.fooled += record["fooled"]
            self.by_class[row["label"]] += [1, joint, *record["fooled"]]
            self.by_queries[record["queries"]] += joint

    def result(self, names: list[str], eligible: int) -> dict[str, Any]:
        def named(counts: np.ndarray) -> dict[str, int]:
            return dict(zip(names, counts.tolist(), strict=True))

        queries = sorted(self.by_queries)
        successes = np.cumsum([self.by_queries[count] for count in queries]).tolist()
        return {
            **{name: self.sums[name] for name in ("joint", "joint_all", "stalled", "total_queries", "seconds")},
            **{f"mean_{name}": self.sums[name] / max(eligible, 1) for name in _AVERAGED},
            "fooled": named(self.fooled),
            "fooled_all": named(self.fooled_all),
            "joint_within_queries": [list(pair) for pair in zip(queries, successes, strict=True)],
            "classes": {
                str(label): {"eligible": int(counts[0]), "joint": int(counts[1]), "fooled": named(counts[2:])}
                for label, counts in sorted(self.by_class.items())
            },
        }


def summarise(header: dict[str, Any], rows: Iterable[dict[str, Any]], skipped: list[Any]) -> dict[str, Any]:
    """Counts and means are over the eligible images, but for those named `_all` and the totals."""
    names = [model["name"] for model in header["models"]]
    tallies: dict[str, _Tally] = collections.defaultdict(lambda: _Tally(len(names)))
    images, eligible, right = 0, 0, np.zeros(len(names), int)
    for row in rows:
        images, eligible, right = images + 1, eligible + row["eligible"], right + row["clean_right"]
        for name, record in row["methods"].items():
            tallies[name].add(row, record)
    methods = {name: tally.result(names, eligible) for name, tally in tallies.items()}
    models = [
        model | {"clean_right": count, "clean_accuracy": count / images}
        for model, count in zip(header["models"], right.tolist(), strict=True)
    ]
    counts = {"images": images, "eligible": eligible, "joint": methods[header["method"]]["joint"]}
    judge_calls = images * (1 + len(methods)) + header["check_calls"]
    rest = {key: value for key, value in header.items() if key != "check_calls"}
    return counts | rest | {"models": models, "methods": methods, "judge_calls": judge_calls, "skipped": skipped}
