"""Table 1: the transferability classifier's accuracy.

    python main.py --config=configs/paper/table1.py:cifar10 --workdir=runs/paper

It takes six runs of 50,000 set-up queries.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys


def get_config(preset: str = "demo") -> ConfigDict:
    return keys.paper_config(preset, "table1")
