import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import ntjax
from ntjax import UsageError
from ntjax.models import zoo
from ntjax.training.demo import weight_file
from tests import toys


class Head(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.5, deterministic=not train)(x.reshape(len(x), -1) - 0.5)
        return nn.Dense(toys.CLASSES, use_bias=False)(x)


def test_kinds_of_model_with_their_own_preprocessing_mix_in_one_run():
    a, b, c = (toys.linear(seed) for seed in range(3))
    flax = ntjax.from_flax(Head(), {"params": {"Dense_0": {"kernel": a.weights}}}, {"train": False})
    function = ntjax.from_function(
        lambda w, x: x.transpose(0, 2, 3, 1).reshape(len(x), -1) @ w,
        b.weights * 2,
        layout="NCHW",
        mean=[0.5] * 3,
        std=2,
    )
    larger = ntjax.from_function(lambda x: c(nn.avg_pool(x, (2, 2), (2, 2))), size=16)
    images, labels = toys.images(a, 8)
    result = ntjax.attack(
        images, labels, attacked=flax, protected=[function, larger], monitored=toys.in_numpy(b), eps=32 / 255
    )
    assert result.joint.sum() == result.eligible.sum() > 0
    for row, mine, theirs in zip(
        result.rows, *(m(result.images / np.float32(255)).argmax(1) for m in (a, b)), strict=True
    ):
        assert (row["attacked prediction"], row["protected prediction"], row["monitored prediction"]) == (
            mine,
            theirs,
            theirs,
        )


@pytest.mark.parametrize(
    ("module", "reference", "extra"), [("timm", "timm/resnet18", "timm"), ("onnx", "m.onnx", "onnx")]
)
def test_a_missing_extra_gives_its_install_command(module, reference, extra, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf'pip install ".\[{extra}\]"'):
        ntjax.load_model(reference)


@pytest.mark.peers
def test_a_pytorch_module_gives_its_gradients_and_is_left_as_it_was(demo):
    torch, torch_zoo = pytest.importorskip("torch"), pytest.importorskip("benchmarks.torch_zoo")
    net = torch_zoo.loaded("vgg11_narrow", load_file(weight_file("vgg11_narrow", 0))).train()
    before = {name: value.clone() for name, value in net.state_dict().items()}
    mean, std = zoo.CIFAR_NORMALISATION
    model, images = ntjax.from_torch(net, mean=mean, std=std), demo.images[:4] / np.float32(255)
    gradient = jax.jit(jax.vmap(jax.grad(lambda x, model: model(x[None])[0, 3]), (0, None)))
    with torch.no_grad():
        np.testing.assert_allclose(gradient(images, model), gradient(images, demo.vgg), atol=1e-3)
        result = ntjax.attack(demo.data, attacked=demo.resnet, protected=model, controls=False)
    assert result.joint.sum() == result.eligible.sum() > 20
    assert net.training and all(p.requires_grad for p in net.parameters())
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())


@pytest.mark.peers
def test_a_timm_transformer_brings_its_own_size_and_normalisation(demo):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    net = timm.create_model("vit_tiny_patch16_224", num_classes=10, depth=1)
    inputs = torch.nn.functional.interpolate(
        torch.tensor(demo.images[:2]).permute(0, 3, 1, 2) / 255, 224, mode="bilinear"
    )
    expected = net.eval()((inputs - 0.5) / 0.5).detach()
    np.testing.assert_allclose(ntjax.from_torch(net)(demo.images[:2] / np.float32(255)), expected, atol=1e-4)


@pytest.mark.peers
def test_several_large_batches_through_pytorch_finish(rng):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nets = [torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 224 * 224, 2)) for _ in range(2)]
    result = ntjax.attack(rng.integers(0, 256, (8, 224, 224, 3), np.uint8), attacked=nets[0], protected=nets[1])
    assert len(result.images) == 8 and result.joint.sum() == result.eligible.sum()


@pytest.mark.peers
@pytest.mark.parametrize("wrap", [lambda y: (y, None), lambda y: {"logits": y}], ids=["tuple", "dict"])
def test_a_module_may_wrap_its_logits_change_its_input_and_come_in_inference_mode(wrap):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Linear):
        def forward(self, x):
            return wrap(super().forward(x.mul_(2).flatten(1)))

    net = Net(3, 2)
    with torch.inference_mode():
        model = ntjax.from_torch(net)
    gradient = jax.grad(lambda x: model(x)[0, 1])(np.ones((1, 1, 1, 3), np.float32))
    np.testing.assert_allclose(gradient.ravel(), 2 * net.weight[1].detach())


@pytest.mark.peers
def test_a_timm_transformer_keeps_the_size_that_it_was_built_for(demo):
    net = pytest.importorskip("timm").create_model("vit_tiny_patch16_224", img_size=64, num_classes=10, depth=1)
    assert ntjax.from_torch(net)(demo.images[:2] / np.float32(255)).shape == (2, 10)


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
def test_a_quantised_module_is_known_by_its_weights_and_only_predicts(demo):
    torch = pytest.importorskip("torch")
    nets = [torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10)) for _ in range(2)]
    a, b = (ntjax.from_torch(torch.ao.quantization.quantize_dynamic(net)) for net in nets)
    assert a.apply.fingerprint != b.apply.fingerprint and len(ntjax.score(demo.data, models=[a])) == 32
    with pytest.raises(UsageError, match="no gradients"):
        a.fast()
