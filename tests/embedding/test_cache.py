import os

import pytest

import dyko
from dyko.core.errors import InputError
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import find_inputs, load_inputs


def test_prune_removes_only_unused_entries(write_slides, encoder_path, tmp_path, monkeypatch):
    monkeypatch.setenv("DYKO_CACHE", str(tmp_path / "cache"))
    inputs, options = find_inputs(write_slides("a", "b")), EmbedOptions(encoder=encoder_path)
    files = load_inputs(inputs, options).files
    user_file = tmp_path / "cache/features/patient-1.h5"
    user_file.write_text("user data")
    for file in (*files.values(), user_file):
        os.utime(file, (0, 0))
    sizes = {slide_id: file.stat().st_size for slide_id, file in files.items()}
    assert (dyko.cache().file_count, dyko.cache().size_bytes) == (2, sum(sizes.values()))
    with pytest.raises(InputError, match="requires `prune`"):
        dyko.cache(older_than=1)
    load_inputs(inputs.select("a"), options)
    report = dyko.cache(prune=True)
    assert (report.size_bytes, report.removed_bytes) == (sizes["a"], sizes["b"])
    assert (files["a"].exists(), files["b"].exists()) == (True, False)
    assert dyko.cache(prune=True, older_than=0).file_count == 0
    assert user_file.exists()
    assert all(file.exists() for file in load_inputs(inputs, options).files.values())


def test_cached_slides_of_a_model_do_not_load_the_encoder(write_slides, encoder_path, monkeypatch):
    inputs = find_inputs(write_slides("a", "b"))
    loaded = load_inputs(inputs, EmbedOptions(encoder=encoder_path))
    monkeypatch.delattr("dyko.embedding.inputs.create_runner")
    assert load_inputs(inputs, EmbedOptions(), dyko.read_bag(loaded.files["a"]).origin) == loaded
