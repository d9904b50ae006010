import pytest


@pytest.fixture
def cli(quick_cli):
    return quick_cli
