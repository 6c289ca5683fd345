"""Figure 2: LIME explanations of clean images and of their examples.

    python main.py --config=configs/paper/figure2.py:cifar10 --workdir=runs/paper

It takes 5,120 forward passes for each of 32 images.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys


def get_config(preset: str = "demo") -> ConfigDict:
    return keys.paper_config(preset, "figure2")
