"""Downloads, against a small hub on the loopback address."""

import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

import dyko
from dyko.cli.main import main
from dyko.core.errors import InputError
from dyko.encoders.families import conch
from dyko.encoders.loading import load_image_encoder, load_text_tower
from dyko.encoders.registry import resolve_encoder
from tests.encoders.tiny import save_clip, save_image_model


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.server.directory / self.path.rpartition("/")[2]
        status, code = self.server.error_response or ((200, "") if path.is_file() else (404, "EntryNotFound"))
        content = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.error_response = save_image_model(tmp_path / "served"), None
        (server.directory / "preprocessor_config.json").write_text('{"do_normalize": true}')
        server.url = f"http://127.0.0.1:{server.server_port}"
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load_encoder(name):
    return load_image_encoder(resolve_encoder(name), "cpu")


def test_hub_model_without_a_normalization_is_rejected(hub):
    (hub.directory / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="how its input is normalized"):
        resolve_encoder("lab/tiny")


def test_downloaded_encoder_works_offline_with_its_text_tower(hub, tmp_path, monkeypatch, capsys):
    def get_state():
        return dyko.list_encoders().set_index("name").downloaded["plip"]

    hub.directory = save_clip(tmp_path / "clip", feature_dim=512, tile_px=224)
    assert get_state() == "no"
    dyko.download_encoder("plip", text=False)
    assert get_state() == "partly"
    for arguments in (["--download", "plip"], []):
        with pytest.raises(SystemExit, match="0"):
            main(["encoders", *arguments])
    assert "Owkin non-commercial" in capsys.readouterr().out
    assert get_state() == "yes"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_encoder("plip").feature_dim == 512
    assert load_text_tower(resolve_encoder("plip"), "cpu").encode_texts(["tumor"]).shape == (1, 512)


def test_conch_v15_needs_no_access_to_titan(hub, make_builtin_spec):
    titan = make_builtin_spec("titan")
    hub.directory = titan.source
    expected_revision = load_image_encoder(titan, "cpu").revision
    (titan.source / "conch_v1_5_pytorch_model.bin").rename(titan.source / "pytorch_model_vision.bin")
    spec = replace(resolve_encoder("conch_v15"), feature_dim=None)
    assert load_image_encoder(spec, "cpu").revision == expected_revision
    assert [path.name for path in Path(constants.HF_HUB_CACHE).glob("models--*")] == [
        "models--MahmoodLab--conchv1_5"
    ]
    assert load_text_tower(spec, "cpu").embedding_dim == load_text_tower(titan, "cpu").embedding_dim


def test_download_is_silent_and_cached_for_offline_use(hub, monkeypatch, capfd):
    revision = load_encoder("lab/tiny").revision
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_encoder("lab/tiny").revision == load_encoder(str(hub.directory)).revision == revision


@pytest.mark.parametrize(
    ("error_response", "message"),
    [
        ((401, "GatedRepo"), "MahmoodLab/UNI is gated.*hf auth login"),
        ((403, "GatedRepo"), "MahmoodLab/UNI is gated"),
        ((401, "RepoNotFound"), "no such model or it is private"),
        ((403, ""), r"refused \(HTTP 403\)"),
        ((503, ""), r"unreachable \(HTTP 503\)"),
        ((404, "EntryNotFound"), "has no model.safetensors"),
    ],
)
def test_http_errors_have_specific_messages(hub, error_response, message):
    hub.error_response = error_response
    with pytest.raises(InputError, match=message):
        load_encoder("uni")


def test_unreachable_hub(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(InputError, match=r"unreachable.*NAME=DIRECTORY"):
        load_encoder("keep")


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="offline mode is on"):
        load_encoder("keep")


def test_conch_tokenizer_is_downloaded_once_and_verified(hub, make_builtin_spec, monkeypatch):
    spec = make_builtin_spec("conch")
    served_path = (spec.source / conch.CONCH_TOKENIZER_FILE).rename(
        hub.directory / conch.CONCH_TOKENIZER_FILE
    )
    monkeypatch.setattr(conch, "TOKENIZER_URL", f"{hub.url}/{conch.CONCH_TOKENIZER_FILE}")
    with pytest.raises(InputError, match="checksum"):
        load_text_tower(spec, "cpu")
    monkeypatch.setattr(conch, "TOKENIZER_SHA256", hashlib.sha256(served_path.read_bytes()).hexdigest())
    load_text_tower(spec, "cpu")
    served_path.unlink()
    assert load_text_tower(spec, "cpu").fits_context("tumor cells")
