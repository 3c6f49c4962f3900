"""A plug-in encoder in the commands, and on a Dask worker in another process."""

import pandas as pd
import pytest
import torch
from torch import nn

import dyko
from dyko.encoders import registry
from tests.slides.slide_files import make_tissue, save_svs

SLIDE_IDS = [f"slide-{index}" for index in range(6)]


@pytest.fixture(autouse=True)
def _set_up_project(tmp_path, monkeypatch):
    """Write slides and labels to the working directory, and register a factory that cannot be imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_plugin_specs", {})
    for seed, slide_id in enumerate(SLIDE_IDS):
        save_svs(tmp_path / "slides" / f"{slide_id}.svs", make_tissue(336, 448, seed), mpp=2)
    pd.DataFrame({"slide_id": SLIDE_IDS, "label": ["a", "b"] * 3}).to_csv("labels.csv", index=False)
    dyko.register_encoder("lab", lambda: nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten()), tile_px=32)


def test_commands_use_the_plugin_and_report_its_absence(run_cli):
    for command in (
        "check slides --labels labels.csv --encoder lab",
        "embed slides -o features --encoder lab",
        "concepts --examples slides --labels labels.csv --encoder lab -o bank.safetensors",
        "train slides --labels labels.csv --encoder lab --concepts bank.safetensors -o model.dyko",
        "predict model.dyko slides -o expected.csv",
        "explain model.dyko slides/slide-0.svs -o report",
    ):
        result = run_cli(*command.split())
        assert result.exit_code == 0, result.stderr
    bag = dyko.read_bag("features/slide-0.h5")
    assert (bag.origin.encoder, bag.origin.space, bag.features.shape[1]) == ("lab", "lab", 12)

    registry._plugin_specs.clear()
    result = run_cli("predict", "model.dyko", "slides", "-o", "actual.csv")
    assert result.exit_code == 2
    assert "plug-in 'lab', which is not available" in " ".join(result.stderr.split())
    # Prediction from stored features needs no encoder.
    assert run_cli("predict", "model.dyko", "features", "-o", "actual.csv").exit_code == 0
    pd.testing.assert_frame_equal(pd.read_csv("actual.csv"), pd.read_csv("expected.csv"))


def test_dask_worker_receives_the_factory():
    distributed = pytest.importorskip("distributed")
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=True, **loopback) as cluster:
        options = {"encoder": "lab", "scheduler": cluster.scheduler_address}
        dyko.embed("slides", "remote", **options)
        dyko.evaluate(
            "remote",
            "labels.csv",
            "remote-evaluation",
            methods=["dyko"],
            shots=[1],
            folds=2,
            repeats=1,
            **options,
        )
    dyko.embed("slides", "local", encoder="lab")
    for slide_id in SLIDE_IDS:
        remote, local = (dyko.read_bag(f"{directory}/{slide_id}.h5") for directory in ("remote", "local"))
        assert remote.origin == local.origin
        torch.testing.assert_close(remote.features, local.features, atol=1e-2, rtol=1e-2)
