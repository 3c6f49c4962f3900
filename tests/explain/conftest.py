import pytest

from tests.demo import demo_directory  # noqa: F401
from tests.explain.helpers import fit_model


@pytest.fixture(scope="session")
def model():
    return fit_model()
