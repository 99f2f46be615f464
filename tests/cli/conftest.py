import pytest


@pytest.fixture(autouse=True)
def _no_diagrams(undrawn, unrendered):
    pass
