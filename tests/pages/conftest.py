import pytest
from browser import DESKTOP, chromium


@pytest.fixture(scope="package")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def open_page(browser):
    """Opens a URL. The page must raise no error, and ask for nothing from anywhere else."""
    pages, faults = [], []

    def opened(url, **screen):
        page, home = browser.new_page(**(screen or DESKTOP)), url.partition("#")[0].removesuffix("view")
        pages.append(page)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        page.goto(url)
        return page

    yield opened
    for page in pages:
        page.close()
    assert faults == []
