import json
import signal
import subprocess
import sys

import pytest

from tests.review.client import TIMEOUT_SECONDS, AppClient
from tests.review.cohorts import make_point, make_rectangle


def read_inputs(app):
    marks = app.get_json("slides/tumor-0/marks")
    return app.labels, app.overview["classes"], marks


def test_undo_and_redo_cover_every_input(app):
    def get_mark_id():
        return next(mark["id"] for mark in app.get_json("slides/tumor-0/marks") if mark["name"] == "stroma")

    steps = [
        lambda: app.save("classes", name="other"),
        lambda: app.save("slides/tumor-2/label", name="other"),
        lambda: app.save("slides/normal-0/label", name=None),
        lambda: app.save("slides/tumor-0/marks", name="tumor", geometry=make_point(0, 0)),
        lambda: app.save("slides/tumor-0/marks", name="stroma", geometry=make_rectangle(0, 4, 2, 6)),
        lambda: app.save(f"marks/{get_mark_id()}/geometry", geometry=make_rectangle(0, 4, 3, 6)),
        lambda: app.save("classes", old_name="tumor", name="tumor", description="Crowded nuclei"),
        lambda: app.save("classes", old_name="tumor", name="carcinoma"),
        lambda: app.save(f"marks/{get_mark_id()}/delete"),
        lambda: app.save("classes/delete", name="carcinoma"),
        lambda: app.save("imports/labels?name=a.csv", b"slide_id,label\ntumor-5,new\n"),
    ]
    states, changes = [read_inputs(app)], []
    for step in steps:
        changes.append(step())
        states.append(read_inputs(app))
        assert states[-1] != states[-2]
    inverses = []
    for change, expected in zip(changes[::-1], states[-2::-1], strict=True):
        inverses.append(app.save(f"changes/{change['revision']}/revert"))
        assert read_inputs(app) == expected
    for inverse, expected in zip(inverses[::-1], states[1:], strict=True):
        app.save(f"changes/{inverse['revision']}/revert")
        assert read_inputs(app) == expected
    assert app.get_json("changes")[0]["description"] == "Redo: Import 1 label"


def test_two_tabs_do_not_overwrite_each_other(app):
    other_tab = AppClient(app.url)
    app.save("slides/tumor-2/label", name="tumor")
    other_tab.save("slides/tumor-3/label", name="tumor")
    response = other_tab.post("slides/tumor-2/label", name="normal")
    assert (response.status_code, app.labels["tumor-2"]) == (409, "tumor")
    assert "Label tumor-2 as tumor" in response.text
    other_tab.read_state().save("slides/tumor-2/label", name="normal")
    assert (app.labels["tumor-2"], app.labels["tumor-3"]) == ("normal", "tumor")


@pytest.mark.parametrize(("stop_signal", "exit_code"), [(signal.SIGKILL, -9), (signal.SIGINT, 0)])
def test_acknowledged_changes_survive_the_process(cohort, start_app, tmp_path, stop_signal, exit_code):
    arguments = ["review", cohort.features, "-o", tmp_path / "project", "--no-browser", "--port", "0"]
    # A shell's background job, such as this test run, may have inherited an ignored SIGINT.
    script = (
        "import signal as s; s.signal(s.SIGINT, s.default_int_handler); import dyko.cli.main as m; m.main()"
    )
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            app = AppClient(process.stdout.readline().split()[-1])
            app.save("classes", name="tumor")
            app.save("slides/tumor-0/marks", name="tumor", geometry=make_point(1, 1))
            app.save("slides/tumor-0/label", name="tumor")
            with app.http.stream("GET", "events"):  # an open tab must not delay the exit
                process.send_signal(stop_signal)
                assert process.wait(TIMEOUT_SECONDS) == exit_code
        finally:
            process.kill()
    app = start_app()
    assert app.labels == {"tumor-0": "tumor"}
    assert [mark["geometry"] for mark in app.get_json("slides/tumor-0/marks")] == [make_point(1, 1)]
    assert len(app.get_json("changes")) == 3


def test_repeating_the_command_keeps_corrections(app, start_app, cohort):
    app.save("slides/tumor-0/label", name="normal")
    app.save("slides/tumor-1/label", name=None)
    app.server.close()
    labels = start_app(labels=cohort.labels).labels
    assert (labels["tumor-0"], labels.get("tumor-1"), labels["tumor-2"]) == ("normal", None, "tumor")


def test_bad_input_is_refused_and_changes_nothing(app):
    revision = app.overview["revision"]
    outside = json.dumps({"type": "Feature", "geometry": make_point(90, 0), "properties": {"name": "fat"}})
    for response, message in [
        (app.post("slides/tumor-0/label", name="missing"), "missing"),
        (app.post("slides/tumor-0/marks", name="tumor", geometry=make_point(90, 0)), "outside"),
        (app.post("slides/tumor-0/marks", name="tumro", geometry=make_point(0, 0)), "resembles"),
        (app.post("slides/tumor-0/marks", name="tumor", geometry=make_rectangle(1, 1, 1, 1)), "area"),
        (app.post("slides/tumor-0/marks", name="tumor", geometry={"type": "Circle"}), "invalid"),
        (app.post("imports/annotations?name=tumor-0.geojson", outside.encode()), "outside"),
        (app.post("imports/annotations?name=tumor-0.geojson", b"{"), "tumor-0.geojson"),
        (app.post("imports/annotations?name=unknown.geojson", b"{}"), "no slide 'unknown'"),
        (app.post("imports/labels?name=a.csv", b"slide_id,label\nunknown,x\n"), "a.csv"),
        (app.post("imports/labels?name=../a.csv", b"slide_id,label\ntumor-0,x\n"), "invalid"),
    ]:
        assert response.is_client_error
        assert message in response.text
    assert app.read_state().overview["revision"] == revision
