"""Headless Chromium, for the tests of the pages."""

import shutil
from contextlib import contextmanager

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
DESKTOP = {"viewport": {"width": 1280, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True}
# Visible text that is under 11 px on the screen, or whose contrast is under 4.5 to 1.
HARD_TO_READ = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => ((value / 255 + 0.055) / 1.055) ** 2.4;
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const ground = (node) => {
    const colour = channels(getComputedStyle(node).backgroundColor);
    return colour.length === 3 ? colour : ground(node.parentElement);
  };
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  const shown = [...document.querySelectorAll("body *")].filter((n) => hasText(n) && n.checkVisibility());
  return shown.filter((node) => {
    const style = getComputedStyle(node), scale = node.getScreenCTM?.().a ?? 1;
    const [ink, paper] = [light(channels(node.getScreenCTM ? style.fill : style.color)), light(ground(node))];
    return parseFloat(style.fontSize) * scale < 11 || Math.max(ink / paper, paper / ink) < 4.5;
  }).map((node) => node.outerHTML.slice(0, 120));
}"""


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium")):
        pytest.skip("no chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=QUIET)
        try:
            yield browser
        finally:
            browser.close()


def expect(target):
    """Playwright's `expect`, with time for a busy machine."""
    wait_for = pytest.importorskip("playwright.sync_api").expect
    wait_for.set_options(timeout=30_000)
    return wait_for(target)


def assert_readable(page):
    """The page does not scroll sideways, and all its text is large enough and stands out from its ground."""
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert page.evaluate(HARD_TO_READ) == []


def smallest_side(page, selector):
    boxes = page.eval_on_selector_all(selector, "all => all.map(node => node.getBoundingClientRect())")
    return min(min(box["width"], box["height"]) for box in boxes if box["width"])
