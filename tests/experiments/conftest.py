import needs
import pytest


@pytest.fixture(autouse=True)
def sandboxed():
    """Nearly every test here runs commands in the sandbox."""
    needs.sandbox()
