import multiprocessing

import pytest

from tests.encoders.tiny import save_image_model
from tests.slides import slide_files


@pytest.fixture(scope="session")
def encoder_path(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("encoders") / "tiny")


@pytest.fixture(scope="session")
def other_encoder_path(tmp_path_factory):
    """Return an encoder with the same name and different weights."""
    return save_image_model(tmp_path_factory.mktemp("encoders") / "tiny", seed=1)


@pytest.fixture
def write_slides(tmp_path):
    """Return a function that writes slides of 8 × 6 tiles, and returns their directory."""

    def write_slides(*names, seed=0):
        for offset, name in enumerate(names):
            slide_files.save_svs(
                tmp_path / "slides" / f"{name}.svs", slide_files.make_tissue(336, 448, seed + offset), mpp=2
            )
        return tmp_path / "slides"

    return write_slides


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "features"


@pytest.fixture
def start_process():
    """Start real processes. They are forked from a server that has imported PyTorch once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["dyko.cli.main", "dyko.workflows.embed", "dyko.embedding.extraction", "distributed"]
    )
    processes = []

    def start_process(target, *args):
        processes.append(context.Process(target=target, args=args))
        processes[-1].start()
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def cluster():
    """Return a Dask scheduler on loopback, with no workers."""
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **loopback) as cluster:
        yield cluster
