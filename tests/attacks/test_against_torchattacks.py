import jax
import numpy as np
import pytest

import ntjax
from ntjax.attacks import BIM, cross_entropy, diverse, reversed_ensemble, smoothed

torch = pytest.importorskip("torch")
torchattacks = pytest.importorskip("torchattacks")
pytestmark = pytest.mark.peers

BUDGET = {"eps": 8 / 255, "alpha": 3 / 255, "steps": 10}


@pytest.fixture(scope="module")
def twins():
    """One smooth network in both frameworks."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10))
    a, b, c, d = (parameter.detach().numpy() for parameter in net.parameters())
    return net.eval(), ntjax.from_function(
        lambda x: jax.numpy.tanh(x.reshape(len(x), -1) @ a.T + b) @ c.T + d, layout="NCHW"
    )


def to_torch(images):
    return torch.tensor(np.float32(images)).permute(0, 3, 1, 2).contiguous() / 255


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("BIM", BUDGET, {"method": "bim"}),
        ("FGSM", {"eps": 8 / 255}, {"method": "fgsm"}),
        ("MIFGSM", BUDGET, {"method": "bim", "momentum": 1.0}),
        ("NIFGSM", BUDGET, {"method": "bim", "momentum": 1.0, "nesterov": True}),
        ("TIFGSM", BUDGET | {"diversity_prob": 0}, {"method": "bim", "smoothing": 15}),
    ],
)
def test_deterministic_attacks_give_the_same_pixels(twins, demo, name, theirs, ours):
    images, labels = demo.images[:8], demo.labels[:8]
    expected = getattr(torchattacks, name)(twins[0], **theirs)(to_torch(images), torch.tensor(labels).long())
    result = ntjax.attack(images, labels, attacked=twins[1], controls=False, **ours)
    assert (result.images == (expected * 255).round().permute(0, 2, 3, 1).numpy()).mean() > 0.999


def test_input_diversity_draws_the_same_views(demo):
    """There are few possible views, so their frequencies can be compared one by one."""
    image, draws = demo.images[:1], 2000
    torch.manual_seed(0)
    attack = torchattacks.DIFGSM(torch.nn.Linear(1, 1))
    theirs = np.stack([attack.input_diversity(to_torch(image))[0].permute(1, 2, 0).numpy() for _ in range(draws)])
    view = diverse(lambda seen, key: (seen, seen))
    ours = jax.vmap(lambda key: view(image[0] / np.float32(255), key)[1])(jax.random.split(jax.random.key(0), draws))
    views, counts = np.unique(theirs.reshape(draws, -1), axis=0, return_counts=True)
    distances = np.stack([np.abs(np.reshape(ours, (draws, -1)) - one).max(1) for one in views], 1)
    assert distances.min(1).max() < 1e-4
    found = np.bincount(distances.argmin(1), minlength=len(views))
    assert (np.abs(found - counts) < 4 * np.sqrt(found + counts)).all()


def test_transforms_pull_the_gradient_back_exactly(twins, demo):
    objective, image, key = (
        reversed_ensemble([twins[1]], loss=cross_entropy),
        demo.images[0] / np.float32(255),
        jax.random.key(1),
    )
    view = diverse(lambda seen, key: (seen, seen), 1.0)
    expected = jax.grad(lambda x: objective(view(x, key)[1], 3))(image)
    np.testing.assert_allclose(diverse(objective.direction(3), 1.0)(image, key)[0], expected, atol=1e-6)
    bim = BIM(8 / 255, 1 / 255)
    assert bim.step(smoothed(diverse(objective.direction(3))), bim.init(image, key))[0].count == 1
