"""Find images on which a new model (attacked) is wrong and the old one (protected) is right.

    python main.py --config=configs/release_check.py:cifar10 --config.data.limit=200 \\
      --config.protected=resnet18@float.safetensors --config.attacked=int8.onnx

The old model must give gradients. The demo compares two trainings of one network.
Expect joint success on nearly every eligible image, in about ten queries of an int8 file.
"""

from ml_collections import ConfigDict

from ntjax.cli import keys
from ntjax.training import demo


def get_config(preset: str = "demo") -> ConfigDict:
    config = keys.attack_config(preset, "release_check", attacked="", protected="vgg16_bn")
    if preset == "demo":
        config.attacked = f"vgg11_narrow@{demo.weight_file('vgg11_narrow', seed=1)}"
    return config
