"""Table 2: white-box RLFE.

    python main.py --config=configs/paper/table2.py:cifar10 --workdir=runs/paper

Nine rows. The default method succeeds on every eligible image.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys


def get_config(preset: str = "demo") -> ConfigDict:
    return keys.paper_config(preset, "table2")
