"""Figure 3: the protected model's rate in each setting.

    python main.py --config=configs/paper/figure3.py:cifar10 --workdir=runs/paper

Its runs are rows of Tables 2, 4 and 5, which one work directory shares.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys


def get_config(preset: str = "demo") -> ConfigDict:
    return keys.paper_config(preset, "figure3")
