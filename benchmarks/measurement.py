"""Random bags, timers and memory measurement for the benchmarks."""

import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np


def make_random_bag(tile_count, feature_dim=768, seed=0):
    """Return features around 16 cluster centers that all bags share, with an offset set by `seed`."""
    centers = np.random.default_rng(feature_dim).standard_normal((16, feature_dim), np.float32)
    rng = np.random.default_rng(seed)
    centers = centers / 2 + rng.standard_normal(feature_dim, np.float32) / 8
    features = rng.standard_normal((tile_count, feature_dim), np.float32)
    for chunk in np.array_split(features, -(-tile_count // 4096)):
        chunk += centers[rng.integers(16, size=len(chunk))]
    return features


def time_call(function, *args, clock=time.perf_counter):
    """Return the result of `function(*args)` and its duration in seconds."""
    start = clock()
    result = function(*args)
    return result, clock() - start


def measure_median_seconds(function, *args, repeat_count=5):
    """Return the median duration of `repeat_count` calls of `function`, after one warm-up call."""
    function(*args)
    return statistics.median(time_call(function, *args)[1] for _ in range(repeat_count))


def get_peak_memory_mb():
    status_path = Path("/proc/self/status")
    if status_path.exists():  # on Linux, getrusage also includes the parent process's peak
        return int(status_path.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def run_in_subprocess(function, *args):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, *args).result()
