import io
import socket
import webbrowser
from pathlib import Path

import httpx2
import numpy as np
import pytest
from PIL import Image

import dyko
from tests.review.client import wait_until
from tests.slides.slide_files import LABEL_COLOR

PATHS = (
    "/",
    "/icon.svg",
    "/api/state",
    "/api/events",
    "/api/slides/tumor-0/tiles/0/0/0",
    "/api/exports/labels",
    "/missing",
)


def test_requests_without_the_token_are_refused(app):
    with httpx2.Client(base_url=app.base_url, trust_env=False) as stranger:
        for path in PATHS:
            assert stranger.get(path).status_code == 401, path
            assert stranger.get(path, params={"token": "wröng"}).status_code == 401, path
        assert stranger.post("/api/slides/tumor-0/label", json={"name": None}).status_code == 401
        assert not stranger.cookies
    assert app.labels["tumor-0"] == "tumor"


def test_other_hosts_and_origins_are_refused_even_with_the_token(app):
    for headers in (
        {"Host": "example.test"},
        {"Host": "localhost.example.test:80"},
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ):
        assert app.http.get(app.url, headers=headers).status_code == 403, headers
    tunnel_headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert app.http.get(app.url, headers=tunnel_headers).status_code == 200


def test_cookie_is_hidden_from_scripts_and_other_sites(app):
    response = app.http.get(app.url)
    assert app.url.startswith("http://127.0.0.1:")
    assert {"HttpOnly", "SameSite=Strict"} <= set(response.headers["Set-Cookie"].split("; "))
    assert response.headers["Cache-Control"] == "no-store"


def test_only_slides_of_the_project_are_served(app, cohort):
    path = str(cohort.slides / "tumor-0.svs").replace("/", "%2F")
    for slide_id in ("unknown", "tumor-0.svs", path, "..%2Fproject.sqlite"):
        assert app.http.get(f"slides/{slide_id}/tiles/0/0/0").status_code == 404
    assert app.http.get(f"{app.base_url}/%2E%2E/app.py").status_code == 404
    assert app.http.get("slides/tumor-0/tiles/0/9/0").status_code == 400
    assert app.http.get("slides/tumor-0/tiles/99/0/0").status_code == 422


def test_no_image_shows_the_slide_label(app):
    for resource in ("thumbnail", "crops/0", *(f"tiles/{level}/0/0" for level in range(13))):
        pixels = np.asarray(Image.open(io.BytesIO(app.http.get(f"slides/tumor-0/{resource}").content)), int)
        assert np.abs(pixels - LABEL_COLOR).sum(2).min() > 150, resource


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--slides", "{directory}"), "has no slide named"),
        (("--model", "{labels}"), "labels.csv"),
        (("--label-column", "grade"), "--labels"),
        (("--port", "{port}"), "--port"),
    ],
)
def test_bad_arguments_are_refused_before_a_project_is_created(run_cli, cohort, tmp_path, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        values = {"directory": tmp_path, "labels": cohort.labels, "port": listener.getsockname()[1]}
        arguments = [argument.format(**values) for argument in arguments]
        result = run_cli("review", cohort.features, "-o", tmp_path / "project", "--no-browser", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "project").exists()


def test_browser_gets_the_token_through_a_private_file(cohort, tmp_path, monkeypatch):
    opened_urls = []
    monkeypatch.setattr(webbrowser, "open", opened_urls.append)
    with dyko.review(cohort.features, tmp_path / "project", block=False) as server:
        path = Path.from_uri(wait_until(lambda: opened_urls)[0])
        assert server.url in path.read_text()
        assert path.stat().st_mode & 0o077 == 0
    assert not path.exists()
