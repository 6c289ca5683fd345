"""Attack some models and protect others, with the weights of all.

    python main.py --config=configs/white_box.py:cifar10 --config.data.limit=500

The demo takes seconds. The cifar10 preset first trains its networks, unless they are given as ARCH@PATH.
Expect joint success on every eligible image, in about two steps.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys


def get_config(preset: str = "demo") -> ConfigDict:
    return keys.attack_config(preset, attacked="resnet50", protected="vgg16_bn,densenet121")
