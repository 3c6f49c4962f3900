"""Entry points for subprocesses, and helpers that compare their output."""

import asyncio
import itertools
import os
import resource
import signal
import time

import numpy as np

from dyko.cli.main import main
from dyko.cohort import features
from dyko.cohort.discovery import find_feature_files
from dyko.embedding.extraction import EncoderWorker


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def snapshot_features(directory):
    """Return the inode and mtime of each feature file in `directory`. A rewrite changes them."""
    return {file.stem: (file.stat().st_ino, file.stat().st_mtime_ns) for file in directory.glob("*.h5")}


def assert_same_features(directory, expected_directory):
    actual_files, expected_files = find_feature_files(directory), find_feature_files(expected_directory)
    assert list(actual_files) == list(expected_files) != []
    for slide_id, file in actual_files.items():
        actual, expected = features.read_bag(file), features.read_bag(expected_files[slide_id])
        assert actual.origin == expected.origin
        assert np.array_equal(actual.coords, expected.coords)
        np.testing.assert_allclose(actual.features, expected.features, atol=1e-5)


def add_call_hook(owner, name, call_count, hook):
    """Call `hook` after call number `call_count` of the function `name` of `owner`."""
    original, counter = getattr(owner, name), itertools.count(1)

    def wrapper(*args):
        result = original(*args)
        if next(counter) == call_count:
            hook(*args)
        return result

    setattr(owner, name, wrapper)


def kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def run_command(args):
    main([str(arg) for arg in args])


def run_until_killed_in_write(args):
    add_call_hook(features, "write_hdf5", 3, lambda path, *_: (os.truncate(path, 3000), kill_process()))
    run_command(args)


def run_with_pause(args, pause_file):
    """Pause in the middle of the third slide until `pause_file` is removed."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    add_call_hook(
        EncoderWorker,
        "_encode_batch",
        15,
        lambda *_: (pause_file.touch(), wait_until(lambda: not pause_file.exists())),
    )
    run_command(args)


def run_with_file_size_limit(args):
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
    run_command(args)


def run_dask_worker(address, directory, kill_after_batch=0):
    import distributed

    async def serve_tasks():
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        async with distributed.Worker(address, nthreads=1, local_directory=directory, **loopback) as worker:
            await worker.finished()

    add_call_hook(EncoderWorker, "_encode_batch", kill_after_batch, kill_process)
    asyncio.run(serve_tasks())
