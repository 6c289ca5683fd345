"""Table 3: attack an adversarially trained model and protect its plain twin.

    python main.py --config=configs/paper/table3.py:cifar10 --workdir=runs/paper

It retrains each of the three networks.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys


def get_config(preset: str = "demo") -> ConfigDict:
    return keys.paper_config(preset, "table3")
