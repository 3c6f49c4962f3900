import pytest

from dyko.evaluation.fitting import FitRunner
from tests.evaluation.cohorts import create_cohort


class FitLog(list):
    """The (name, repeat, fold) of each fit in this process. The fit at `interrupt_index` raises Ctrl-C."""

    interrupt_index = None


@pytest.fixture
def cohort(tmp_path):
    return create_cohort(tmp_path, (5, 5))


@pytest.fixture
def fit_log(monkeypatch):
    log, original = FitLog(), FitRunner.run_fit

    def run_fit(runner, candidate, draw):
        if len(log) == log.interrupt_index:
            raise KeyboardInterrupt
        log.append((candidate.name, draw.repeat, draw.fold))
        return original(runner, candidate, draw)

    monkeypatch.setattr(FitRunner, "run_fit", run_fit)
    return log
