"""Protect or attack a model whose weights are hidden, through shadows of it.

    python main.py --config=configs/gray_box.py:cifar10 --config.data.limit=500

A shadow with the real model's name is trained with another seed. Each image takes 20 steps.
Expect the hidden model to be fooled on under 1% of the images.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys


def get_config(preset: str = "demo") -> ConfigDict:
    config = keys.attack_config(
        preset, attacked="resnet50", protected="vgg16_bn", attacked_shadows="", protected_shadows="vgg16_bn"
    )
    config.reset_logits = False
    if preset == "imagenet":  # These have published weights, so nothing has to be trained.
        config.protected_shadows = "vgg11_bn,vgg19_bn"
    return config
