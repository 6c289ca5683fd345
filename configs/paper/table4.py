"""Table 4: gray-box, with a shadow of the same architecture.

    python main.py --config=configs/paper/table4.py:cifar10 --workdir=runs/paper

It trains a second copy of each of the three networks.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys


def get_config(preset: str = "demo") -> ConfigDict:
    return keys.paper_config(preset, "table4")
