import io
import shlex
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dyko
from tests.encoders.tiny import save_clip, save_image_model
from tests.review.client import wait_until
from tests.review.cohorts import TRAINING_IDS, make_point, make_rectangle
from tests.slides.slide_files import make_tissue, save_svs


def get_title(app):
    return app.wait_until_idle().overview["model"]["title"]


def test_model_follows_changes_and_names_the_predictions_that_changed(app):
    first_title = get_title(app)
    assert all(row["id"].startswith(row["prediction"]["name"]) for row in app.slides.values())
    swapped = "slide_id,label\nnormal-0,tumor\nnormal-1,tumor\ntumor-0,normal\ntumor-1,normal\n"
    change = app.save("imports/labels?name=swapped.csv", swapped.encode())
    second_title = get_title(app)
    prediction = app.slides["tumor-5"]["prediction"]
    assert (prediction["model"], prediction["name"]) == (second_title, "normal")
    assert prediction["previous"] == {"model": first_title, "name": "tumor"}
    assert app.get_json("slides/tumor-5/explanation")["model"] == second_title != first_title
    app.save(f"changes/{change['revision']}/revert")
    assert get_title(app) == first_title


def test_exported_project_gives_the_same_model_through_train(app, cohort, run_cli, tmp_path, monkeypatch):
    app.save("slides/tumor-2/label", name="tumor")
    app.save("classes", old_name="tumor", name="=tumor, invasive", description="Crowded nuclei")
    app.save("classes", name="normal 2")
    app.save("slides/tumor-0/marks", name="=tumor, invasive", geometry=make_point(0, 0))
    app.save("slides/tumor-0/marks", name="normal 2", geometry=make_point(0, 5))
    app.save("slides/tumor-1/marks", name="stroma", geometry=make_rectangle(0, 4, 3, 6))
    app.save("slides/normal-4/marks", name="Ignore*", geometry=make_point(3, 3))
    app.save("test-set", patient_count=3)
    app.wait_until_idle()
    expected = app.download("exports/model", tmp_path / "expected.dyko")
    shutil.unpack_archive(app.download("exports/project", tmp_path / "project.zip"), tmp_path / "export")
    monkeypatch.chdir(tmp_path / "export")
    result = run_cli(*shlex.split((tmp_path / "export" / "README.txt").read_text().splitlines()[-1])[1:])
    assert result.exit_code == 0, result.stderr
    files = sorted(cohort.features.glob("*.h5"))
    models = dyko.load("model.dyko"), dyko.load(expected)
    np.testing.assert_array_equal(*(model.predict_proba(files) for model in models))
    assert models[0].state_.header == models[1].state_.header
    assert models[0].state_.header.training.mark_counts == {"=tumor, invasive": 1, "Ignore*": 1, "stroma": 6}


def test_exported_predictions_equal_those_of_predict(app, cohort, tmp_path):
    model = app.download("exports/model", tmp_path / "model.dyko")
    dyko.predict(model, cohort.features, tmp_path / "expected.csv")
    exported = pd.read_csv(app.download("exports/predictions", tmp_path / "exported.csv"))
    pd.testing.assert_frame_equal(exported, pd.read_csv(tmp_path / "expected.csv"), atol=1e-5)
    assert Image.open(app.download("slides/tumor-3/figure", tmp_path / "figure.png")).format == "PNG"


def test_marks_survive_export_and_import(app):
    app.save("slides/tumor-0/marks", name="tumor", geometry=make_point(0, 0))
    app.save("slides/tumor-0/marks", name="Ignore*", geometry=make_rectangle(0, 4, 3, 6))
    marks = app.get_json("slides/tumor-0/marks")
    geojson = zipfile.ZipFile(io.BytesIO(app.http.get("exports/annotations").content)).read("tumor-0.geojson")
    assert app.save("imports/annotations?name=tumor-0.geojson", geojson) is None
    app.save("imports/annotations?name=tumor-1.svs.geojson", geojson)
    for result in (marks, app.get_json("slides/tumor-1/marks")):
        assert sorted((mark["name"], mark["tile_count"], mark["geometry"]) for mark in result) == [
            ("Ignore*", 6, make_rectangle(0, 4, 3, 6)),
            ("tumor", 1, make_point(0, 0)),
        ]


@pytest.mark.parametrize(("name", "title"), [("lesion", "Concept: lesion"), ("Ignore*", "Ignored tiles")])
def test_marks_generalize_to_other_slides(app, name, title):
    app.save("slides/tumor-0/marks", name=name, geometry=make_rectangle(0, 0, 10, 1))
    app.wait_until_idle()
    overlays = app.get_json("slides/tumor-5/explanation")["overlays"]
    overlay = next(overlay for overlay in overlays if overlay["title"] == title)
    is_shown = np.array(overlay["palette"])[overlay["indices"], 3] > 127
    assert is_shown[:18].mean() > 0.8  # the planted lesion
    assert not is_shown[18:].any()


def test_test_set_is_blinded_and_never_trained_on(app, cohort, tmp_path):
    app.save("imports/labels?name=labels.csv", cohort.labels.read_bytes())
    for slide_id in TRAINING_IDS:
        app.get_json(f"slides/{slide_id}/explanation")
    assert app.get_json("accuracy")["candidate_count"] == 10
    assert app.post("test-set", patient_count=11).status_code == 400
    change = app.save("test-set", patient_count=10)
    assert app.post(f"changes/{change['revision']}/revert").status_code == 400
    app.save("slides/tumor-5/marks", name="tumor", geometry=make_point(0, 0))
    app.save("slides/tumor-5/label", name="normal")
    app.save("slides/normal-5/label", name=None)

    test_rows = [row for row in app.wait_until_idle().slides.values() if row["is_test"]]
    assert {row["id"] for row in test_rows} == app.slides.keys() - set(TRAINING_IDS)
    assert not any(row["prediction"] or row["suggestion"] or row["map_position"] for row in test_rows)
    for resource in ("explanation", "figure"):
        assert app.http.get(f"slides/tumor-5/{resource}").status_code == 400
    assert app.post("search", slide_id="tumor-5", geometry=make_point(0, 0)).status_code == 400
    matches = app.save("search", slide_id="tumor-0", geometry=make_point(0, 0))
    assert {match["slide_id"] for match in matches} == set(TRAINING_IDS) - {"tumor-0"}
    assert "normal-5" not in app.http.get("exports/predictions").text
    training = dyko.load(app.download("exports/model", tmp_path / "model.dyko")).state_.header.training
    assert (len(training.slides), training.mark_counts) == (4, {})

    estimate = app.get_json("accuracy")["test"]
    accuracy = estimate["scores"][0]
    assert (estimate["slide_count"], estimate["patient_count"]) == (11, 9)
    assert accuracy["low"] < accuracy["value"] == pytest.approx(10 / 11)
    assert estimate["notes"] == ["Not scored (no label yet): 1 test slide."]


def test_patients_of_unlabeled_slides_are_held_out_together(start_app, cohort):
    app = start_app(patients=cohort.labels)
    assert app.labels == {}
    assert app.get_json("accuracy")["candidate_count"] == 14
    table = "slide_id,patient_id\n" + "".join(f"{key},{key.partition('-')[0]}\n" for key in app.slides)
    app.save("imports/patients?name=patients.csv", table.encode())
    app.save("test-set", patient_count=1)
    test_ids = [row["id"] for row in app.read_state().slides.values() if row["is_test"]]
    assert (len(test_ids), len({slide_id.partition("-")[0] for slide_id in test_ids})) == (8, 1)


def test_cross_validation_reports_biased_labels(app):
    wait_until(lambda: any(row["suggestion"] for row in app.read_state().slides.values()))
    slide_id = next(row["id"] for row in app.slides.values() if row["suggestion"])
    app.save(f"slides/{slide_id}/label", name=slide_id.partition("-")[0])
    estimate = app.wait_until_idle().get_json("accuracy")["cross_validation"]
    assert estimate["slide_count"] == 5
    assert estimate["notes"][0].startswith("1 of 5 labels are of suggested slides")


def test_search_finds_the_lesion_in_other_slides(app):
    matches = app.save("search", slide_id="tumor-0", geometry=make_rectangle(0, 0, 4, 1))
    assert all(match["slide_id"].startswith("tumor") and match["tile_index"] < 18 for match in matches[:20])
    assert "text" in app.post("search", phrase="necrosis").text


def test_imported_model_is_shown_until_the_user_switches(start_app, cohort, tmp_path):
    dyko.train(cohort.features, cohort.training_labels, tmp_path / "earlier.dyko")
    app = start_app(model=tmp_path / "earlier.dyko")
    app.save("slides/tumor-4/label", name="tumor")
    app.save("slides/normal-4/label", name="normal")
    assert get_title(app) == "earlier.dyko"
    assert app.get_json("accuracy")["candidate_count"] == 10
    app.save("model", is_imported=False)
    wait_until(lambda: get_title(app) == "Model 1")


def test_features_without_coordinates_can_be_labeled_and_predicted(start_app, cohort, tmp_path):
    (tmp_path / "arrays").mkdir()
    for file in cohort.features.glob("*.h5"):
        np.save(tmp_path / "arrays" / f"{file.stem}.npy", dyko.read_bag(file).features)
    (tmp_path / "arrays" / "truncated.npy").write_bytes(b"\x93NUMPY")
    np.save(tmp_path / "arrays" / "wide.npy", np.ones((5, 99)))
    app = start_app(tmp_path / "arrays", labels=cohort.training_labels).wait_until_idle()
    assert [row["id"] for row in app.slides.values() if row["status"] == "failed"] == ["truncated", "wide"]
    assert app.get_json("slides/tumor-5/explanation")["prediction"] == "tumor"
    assert app.get_json("slides/tumor-5/grid") is None
    assert "coordinates" in app.post("slides/tumor-5/marks", name="tumor", geometry=make_point(0, 0)).text


def test_slides_are_embedded_in_the_background(start_app, tmp_path):
    for name, color in (("pink", (205, 120, 180)), ("purple", (120, 60, 160))):
        save_svs(tmp_path / "slides" / f"{name}.svs", make_tissue(336, 448, color=color), mpp=2)
    (tmp_path / "slides" / "truncated.svs").write_bytes(b"II*\0")
    app = start_app(tmp_path / "slides", encoder=save_image_model(tmp_path / "encoder"))
    assert app.overview["embedding"]["is_running"]
    assert app.slides["pink"]["status"] == "pending"
    assert Image.open(io.BytesIO(app.http.get("slides/pink/tiles/0/0/0").content)).size == (448, 336)
    app.save("imports/labels?name=a.csv", b"slide_id,label\npink,a\npurple,b\n")
    app.save("slides/pink/marks", name="a", geometry=make_point(1, 1))
    wait_until(
        lambda: app.wait_until_idle().slides["purple"]["prediction"] and app.slides["pink"]["prediction"]
    )
    assert app.overview["model"]["summary"] == "2 labels, 1 mark"
    assert app.slides["truncated"]["status"] == "failed"
    assert "truncated.svs" in app.slides["truncated"]["reason"]
    app.server.close()
    with pytest.raises(dyko.InputError, match="contains features made with"):
        start_app(tmp_path / "slides", max_tiles=2)

    old_features = dyko.read_bag(tmp_path / "project" / "features" / "pink.h5").features
    save_svs(tmp_path / "slides" / "pink.svs", make_tissue(336, 448, seed=1), mpp=2)
    app = start_app(tmp_path / "slides")
    wait_until(lambda: app.read_state().slides["pink"]["status"] == "ready")
    assert not np.array_equal(
        dyko.read_bag(tmp_path / "project" / "features" / "pink.h5").features, old_features
    )


def test_descriptions_and_phrases_use_the_text_tower(start_app, tmp_path):
    encoder = save_clip(tmp_path / "encoder")
    for name, color in (("pink", (205, 120, 180)), ("purple", (120, 60, 160))):
        save_svs(tmp_path / "slides" / f"{name}.svs", make_tissue(336, 448, color=color), mpp=2)
    dyko.embed(tmp_path / "slides", tmp_path / "features", encoder=encoder)
    app = start_app(tmp_path / "features")
    app.save("imports/labels?name=a.csv", b"slide_id,label\npink,a\npurple,b\n")
    assert app.wait_until_idle().overview["supports_text"]
    before = app.get_json("slides/pink/explanation")["probabilities"]
    app.save("classes", old_name="a", name="a", description="Keratin pearls in squamous carcinoma")
    assert app.wait_until_idle().get_json("slides/pink/explanation")["probabilities"] != before
    assert {match["slide_id"] for match in app.save("search", phrase="necrosis")} == {"pink", "purple"}


def test_two_slides_with_one_id_fail_alone(start_app, tmp_path):
    for seed, name in enumerate(("first/a", "second/a", "b")):
        save_svs(tmp_path / "slides" / f"{name}.svs", make_tissue(336, 448, seed=seed), mpp=2)
    app = start_app(tmp_path / "slides", encoder=save_image_model(tmp_path / "encoder")).wait_until_idle()
    assert {row["id"]: row["status"] for row in app.slides.values()} == {"a": "failed", "b": "ready"}
    assert "second" in app.slides["a"]["reason"]
