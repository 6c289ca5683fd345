"""Table 6: black-box rates for each class.

    python main.py --config=configs/paper/table6.py:cifar10 --workdir=runs/paper

It trains ten classifiers on 50,000 set-up queries.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys


def get_config(preset: str = "demo") -> ConfigDict:
    return keys.paper_config(preset, "table6")
