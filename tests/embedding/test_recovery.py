"""Recovery from signals, a full disk, concurrent runs and the loss of a Dask worker."""

import os
import signal

import pytest
from torch import nn

import dyko
from dyko.cohort.discovery import find_feature_files
from dyko.cohort.features import read_bag
from dyko.cohort.tables import read_table
from dyko.core.errors import InputError
from dyko.embedding import runner
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import find_inputs, load_inputs
from dyko.encoders import registry
from tests.embedding import processes
from tests.embedding.processes import assert_same_features, snapshot_features, wait_until
from tests.slides import slide_files


@pytest.fixture
def slides(write_slides):
    return write_slides(*"abcdef")


@pytest.fixture
def expected_directory(slides, tmp_path, encoder_path):
    dyko.embed(slides, tmp_path / "expected", encoder=encoder_path)
    return tmp_path / "expected"


@pytest.fixture
def args(slides, output_directory, encoder_path):
    return ["embed", slides, "-o", output_directory, "--encoder", encoder_path]


def assert_resumes(slides, output_directory, expected_directory):
    before = snapshot_features(output_directory)
    assert 0 < len(before) < 6
    assert all(len(read_bag(file).features) == 48 for file in find_feature_files(output_directory).values())
    assert set(dyko.embed(slides, output_directory).status) == {"done"}
    assert before.items() <= snapshot_features(output_directory).items()
    assert_same_features(output_directory, expected_directory)


def test_run_resumes_after_a_kill_during_a_write(
    start_process, args, slides, output_directory, expected_directory
):
    process = start_process(processes.run_until_killed_in_write, args)
    process.join()
    assert process.exitcode == -signal.SIGKILL
    partial_files = list(output_directory.glob(".*.partial"))
    assert partial_files
    for partial_file in partial_files:
        os.utime(partial_file, (0, 0))
    assert_resumes(slides, output_directory, expected_directory)
    assert not list(output_directory.glob(".*.partial"))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_run_resumes_after_a_signal_during_a_slide(
    start_process, args, slides, output_directory, expected_directory, tmp_path, signal_number
):
    process = start_process(processes.run_with_pause, args, tmp_path / "pause")
    wait_until((tmp_path / "pause").exists)
    os.kill(process.pid, signal_number)
    (tmp_path / "pause").unlink()
    process.join()
    assert process.exitcode == (130 if signal_number == signal.SIGINT else -signal_number)
    assert_resumes(slides, output_directory, expected_directory)


def test_full_disk_stops_the_run_and_keeps_existing_files(
    start_process, args, slides, output_directory, encoder_path
):
    dyko.embed(slides, output_directory, encoder=encoder_path)
    before = snapshot_features(output_directory)
    pixels = slide_files.make_tissue(448, 448, contrast=0)
    slide_files.save_tiff(slides / "a.svs", pixels, 8)  # many tiles, a small preview
    process = start_process(processes.run_with_file_size_limit, args)
    process.join()
    assert process.exitcode == 2
    assert snapshot_features(output_directory) == before
    assert not list(output_directory.rglob("*.partial"))


def test_concurrent_runs_share_a_directory(
    start_process,
    args,
    slides,
    output_directory,
    expected_directory,
    tmp_path,
    other_encoder_path,
    monkeypatch,
):
    pause_file = tmp_path / "pause"
    process = start_process(processes.run_with_pause, args, pause_file)
    wait_until(pause_file.exists)
    with pytest.raises(InputError, match="Another run"):
        dyko.embed(slides, output_directory, encoder=other_encoder_path, overwrite=True)
    snapshots = []
    monkeypatch.setattr(
        runner,
        "sleep",
        lambda _: snapshots.append(snapshot_features(output_directory)) or pause_file.unlink(missing_ok=True),
    )
    assert set(dyko.embed(slides, output_directory).status) == {"done"}
    process.join()
    assert process.exitcode == 0
    assert len(snapshots[0]) < 6  # it waited for the slide that the other run had locked
    assert snapshots[0].items() <= snapshot_features(output_directory).items()  # no slide was embedded twice
    assert read_table(output_directory / "status.csv").status.tolist() == ["done"] * 6
    assert_same_features(output_directory, expected_directory)


def test_cluster_matches_local_features_after_a_worker_is_killed(
    start_process,
    run_cli,
    cluster,
    args,
    slides,
    output_directory,
    expected_directory,
    encoder_path,
    tmp_path,
):
    address = cluster.scheduler_address
    killed_worker = start_process(processes.run_dask_worker, address, tmp_path, 3)
    start_process(processes.run_dask_worker, address, tmp_path)
    wait_until(lambda: len(cluster.scheduler.workers) == 2)
    slide_files.corrupt_blocks(
        slide_files.save_svs(slides / "bad.svs", slide_files.make_tissue(336, 448), mpp=2), range(6)
    )
    assert run_cli(*args, "--scheduler", address).exit_code == 1
    killed_worker.join(60)
    assert killed_worker.exitcode == -signal.SIGKILL
    statuses = read_table(output_directory / "status.csv").status.tolist()
    assert statuses == ["done", "done", "failed", *["done"] * 4]
    assert_same_features(output_directory, expected_directory)
    loaded = load_inputs(
        find_inputs(slides).select(["a", "bad"]), EmbedOptions(encoder=encoder_path, scheduler=address)
    )
    assert (list(loaded.files), list(loaded.failures)) == (["a"], ["bad"])


def test_registered_encoder_runs_on_a_worker_that_never_registered_it(
    start_process, cluster, slides, output_directory, tmp_path, monkeypatch
):
    load_log = tmp_path / "loads.txt"

    def create_network():  # a closure, which the worker cannot import
        with load_log.open("a") as file:
            print(os.getpid(), file=file)
        return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())

    monkeypatch.setattr(registry, "_plugin_specs", {})
    dyko.register_encoder("pooled-color", create_network, tile_px=28)
    worker = start_process(processes.run_dask_worker, cluster.scheduler_address, tmp_path)
    table = dyko.embed(slides, output_directory, encoder="pooled-color", scheduler=cluster.scheduler_address)
    assert table.status.tolist() == ["done"] * 6
    assert load_log.read_text().split() == [str(worker.pid)]  # once for all slides, and only on the worker
    bag = read_bag(output_directory / "a.h5")
    assert (bag.origin.encoder, bag.features.shape) == ("pooled-color", (48, 12))
    dyko.embed(slides, tmp_path / "local", encoder="pooled-color")
    assert_same_features(output_directory, tmp_path / "local")
