import os
import shutil
import time
from collections import Counter

import numpy as np
import pytest

import dyko
from dyko.classifier import inputs, summary_cache
from dyko.methods import tile_features
from tests.bags import make_planted_bags

BAGS, LABELS = make_planted_bags(shots=4, tile_count=600, lesion_fraction=0.6)


def wait_for_timestamps():
    time.sleep(2 * summary_cache.TIMESTAMP_RESOLUTION_NS / 1e9)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "features").mkdir()
    paths = [tmp_path / "features" / f"{index}.npy" for index in range(len(BAGS))]
    for path, bag in zip(paths, BAGS, strict=True):
        np.save(path, bag)
    wait_for_timestamps()
    return paths


@pytest.fixture
def call_counts(monkeypatch):
    """The number of reads of each file, and under "kmeans" the number of bags that were clustered."""
    counts, read_bag, fit_kmeans = Counter(), inputs.read_bag, tile_features.fit_kmeans
    monkeypatch.setattr(inputs, "read_bag", lambda path: counts.update([path]) or read_bag(path))

    def count_clustering(rows, cluster_count):
        if len(rows) > 1:  # a fit checks for divergence on a bag of one tile
            counts["kmeans"] += 1
        return fit_kmeans(rows, cluster_count)

    monkeypatch.setattr(tile_features, "fit_kmeans", count_clustering)
    return counts


def fit_and_predict(bags, **arguments):
    predictions = dyko.Classifier().fit(bags, LABELS, **arguments).assess_many(bags)
    return np.array([[*prediction.probabilities, prediction.ood_score] for prediction in predictions])


@pytest.mark.parametrize("annotations", [None, [None] * 7 + [{"Ignore*": range(100)}]])
def test_cached_files_give_the_result_of_arrays_without_clustering(annotations, files, call_counts):
    expected = fit_and_predict(BAGS, annotations=annotations)
    assert np.array_equal(fit_and_predict(files, annotations=annotations), expected)
    call_counts.clear()
    assert np.array_equal(fit_and_predict(files, annotations=annotations), expected)
    assert not call_counts["kmeans"]


def test_a_model_without_attention_predicts_without_reading_a_file(files, call_counts):
    model = dyko.Classifier(dsca=False).fit(files, LABELS)
    call_counts.clear()
    model.assess_many(files)
    assert not call_counts


def test_bags_beyond_the_memory_budget_are_read_twice(files, call_counts, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_RESIDENT_BYTES", 0)
    dyko.Classifier().fit(files, LABELS)
    counts = sorted(call_counts[file] for file in files)
    # Two bags of each class are read once more, to set the scale of heatmaps.
    assert counts[0] >= 1
    assert max(counts[:-4]) <= 2
    assert counts[-1] <= 3


def test_a_copied_directory_keeps_its_summaries(files, call_counts, tmp_path):
    fit_and_predict(files)
    copy = shutil.copytree(files[0].parent, tmp_path / "copy")
    call_counts.clear()
    fit_and_predict([copy / file.name for file in files])
    assert not call_counts["kmeans"]


def test_new_content_with_the_same_size_and_modification_time_is_noticed(files):
    model = dyko.Classifier().fit(files, LABELS)
    handle, status = inputs.CachedBag(files[0]), files[0].stat()
    np.save(files[0], BAGS[3])
    os.utime(files[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    wait_for_timestamps()
    assert np.array_equal(model.predict_proba(files[:1]), model.predict_proba(BAGS[3:4]))
    with pytest.raises(dyko.InputError, match="has changed"):
        handle.read_bag()


def test_truncated_entries_are_computed_again(files):
    expected = fit_and_predict(files)
    entries = list(files[0].parent.rglob("*.safetensors"))
    assert entries
    for entry in entries:
        content = entry.read_bytes()
        entry.unlink()
        entry.write_bytes(content[:-8])
    assert np.array_equal(fit_and_predict(files), expected)


def test_entries_go_to_the_cache_directory_if_they_cannot_go_beside_the_features(files, call_counts):
    (files[0].parent / summary_cache.DIRECTORY_NAME).touch()  # blocks the directory, even for root
    fit_and_predict(files)
    call_counts.clear()
    fit_and_predict(files)
    assert not call_counts["kmeans"]
    assert dyko.cache(prune=True, older_than=0).removed_count


def test_entries_are_as_private_as_their_features(files):
    for file in files:
        file.chmod(0o600)
    wait_for_timestamps()
    fit_and_predict(files)
    entries = (files[0].parent / summary_cache.DIRECTORY_NAME).iterdir()
    assert {entry.stat().st_mode & 0o777 for entry in entries} == {0o600}
