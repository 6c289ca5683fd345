import shutil

import pytest
from scipy.stats import binomtest

import ntjax
from ntjax.report.page import wilson
from tests import toys


def report(folder, count):
    images, labels = toys.images(toys.linear(0), count)
    models = {"attacked": toys.linear(0), "protected": toys.linear(1), "assist": toys.linear(2)}
    return ntjax.attack(
        images, labels, **models, queries=3, eps=16 / 255, batch_size=64, workdir=folder
    ), folder / "report.html"


@pytest.mark.parametrize(("count", "total"), [(0, 10), (7, 31), (500, 500)])
def test_the_interval_is_wilsons(count, total):
    assert wilson(count, total) == pytest.approx(binomtest(count, total).proportion_ci(method="wilson"), abs=1e-4)


def test_the_pages_size_does_not_grow_with_the_images(tmp_path):
    small, large = (report(tmp_path / str(count), count)[1].stat().st_size for count in (64, 640))
    assert large < 1.1 * small


@pytest.mark.peers
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_opens_it_with_no_errors_and_no_requests(tmp_path):
    result, path = report(tmp_path, 64)
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page, messages, requests = (
            playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(),
            [],
            [],
        )
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", lambda error: messages.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert page.inner_text("h1") == f"{100 * result.joint.sum() / result.eligible.sum():.1f}% joint success"
        assert {"Success against queries", "First successes", "First failures"} <= set(
            page.locator("h2").all_inner_texts()
        )
        bar, axis = (page.locator(shape).first.bounding_box() for shape in ("rect", "svg"))
        assert bar["width"] / axis["width"] == pytest.approx(500 / 660 * result.joint[result.eligible].mean(), abs=0.01)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert (messages, requests) == ([], [path.as_uri()])
