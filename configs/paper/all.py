"""Every table and figure of the paper.

    python main.py --config=configs/paper/all.py:cifar10 --workdir=runs/paper

It trains what is missing, after saying how long that takes. A rerun skips the finished rows.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys


def get_config(preset: str = "demo") -> ConfigDict:
    return keys.paper_config(preset, "table1,table2,table3,table4,table5,table6,figure2,figure3")
