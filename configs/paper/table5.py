"""Table 5: gray-box, with shadows of the same family.

    python main.py --config=configs/paper/table5.py:cifar10 --workdir=runs/paper

It needs ResNet-18 and -34, and VGG-11 and -19.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys


def get_config(preset: str = "demo") -> ConfigDict:
    return keys.paper_config(preset, "table5")
