"""Pages in a real browser."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import heldout as ho

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")

COLUMN, LABEL = "<img src=x> $a$ 年齢", "</svg><b>_m</b>"
LEVELS = ["$5-$10", "_東京", "<i>Москва</i>", "{{ 1 }} &amp;"]
FIND_OVERFLOW_JS = """() => [...document.querySelectorAll("main *:not(svg *), svg text")].filter(element => {
    const box = element.getBoundingClientRect();
    const frame = (element.ownerSVGElement ?? document.body).getBoundingClientRect();
    const spills = element.matches("td, th") && element.scrollWidth > element.clientWidth + 1;
    return spills || box.left < frame.left - 1 || box.right > frame.right + 1 || box.bottom > frame.bottom + 1;
}).map(element => element.textContent)"""
FIND_MISALIGNED_JS = """() => [...document.querySelectorAll("td")].filter(cell => {
    const heading = cell.closest("table").rows[0].cells[cell.cellIndex];
    const broken = [...cell.children].some(word => word.getClientRects().length > 1);
    return broken || Math.abs(cell.getBoundingClientRect().right - heading.getBoundingClientRect().right) > 1;
}).map(element => element.textContent)"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("pages"), np.random.default_rng(0)
    data = {
        COLUMN: np.repeat(LEVELS, 50),
        "x": rng.normal(size=200),
        "y": rng.poisson(np.repeat([1, 2, 3, 4], 50)),
    }
    models = {LABEL: f"y ~ `{COLUMN}`", "unbroken" * 12: "y ~ x"}
    ho.compare(models, data, family="poisson").report(directory / "review.html")
    for name, scale in {"huge": 1e6, "tiny": 1e-6}.items():
        table = data | {"y": data["y"] * scale}
        result = ho.compare([*models.values()], table, cv="5x2", also=["loo", "holdout:0.5x5"])
        result.report(directory / f"{name}.html")
    ho.lesson(simulations=20).report(directory / "lesson.html")
    return directory


@pytest.mark.parametrize("name", ["review", "lesson"])
def test_page_is_self_contained_and_responsive(browser, pages, name):
    page = browser.new_page(offline=True)
    address = (pages / f"{name}.html").as_uri()
    requests = []
    messages = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: messages.append(error))
    page.goto(address)
    assert (requests, messages) == ([address], [])
    assert page.locator("figure svg").count() >= 8
    for width in (1280, 768, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(FIND_OVERFLOW_JS) == [], width


@pytest.mark.parametrize("name", ["review", "huge", "tiny"])
def test_table_cells_are_unwrapped_and_aligned(browser, pages, name):
    page = browser.new_page(offline=True)
    page.goto((pages / f"{name}.html").as_uri())
    for width in (1280, 768, 375, 320):
        page.set_viewport_size({"width": width, "height": 800})
        assert (page.evaluate(FIND_MISALIGNED_JS), page.evaluate(FIND_OVERFLOW_JS)) == ([], []), width


def test_names_are_html_escaped(browser, pages):
    page = browser.new_page(offline=True)
    page.goto((pages / "review.html").as_uri())
    assert set(page.locator("svg text").all_text_contents()) >= {COLUMN, LABEL, *LEVELS}
    assert LABEL in page.locator("tbody th").all_text_contents()
    assert page.locator("img, b, i, script").count() == 0
