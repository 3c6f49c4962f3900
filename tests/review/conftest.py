from contextlib import ExitStack

import pytest

import dyko
from tests.review.client import AppClient
from tests.review.cohorts import write_cohort


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture
def start_app(cohort, tmp_path):
    """Return a function that serves the project in `tmp_path` on loopback, and returns a client of it."""
    with ExitStack() as resources:

        def start_app(source=cohort.features, **arguments):
            arguments = {"slides": cohort.slides} | arguments if source == cohort.features else arguments
            server = dyko.review(source, tmp_path / "project", browser=False, block=False, **arguments)
            resources.enter_context(server)
            return AppClient(server.url, server)

        yield start_app


@pytest.fixture
def app(start_app, cohort):
    """A client of a project with two labels in each class, whose first model has been fitted."""
    client = start_app(labels=cohort.training_labels)
    client.wait_until_idle()
    return client
