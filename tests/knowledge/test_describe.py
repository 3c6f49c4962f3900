import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dyko.core.errors import InputError
from dyko.knowledge.chat_client import ChatClient
from dyko.knowledge.tasks import load_task

API_KEY = "sk-made-up-for-this-test"
VALID_REPLY = {
    "descriptions": {"lusc": 'Nests with "keratin" pearls.', "LUAD": "Glands\nwith mucin."},
    "keywords": ["lung"],
}


def make_completion(content):
    text = content if content is None or isinstance(content, str) else json.dumps(content)
    return 200, json.dumps({"choices": [{"message": {"role": "assistant", "content": text}}]})


def make_error_response(status):
    return status, json.dumps({"error": {"message": f"Cannot serve key {API_KEY} now"}})


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers, body))
        replies = self.server.replies
        status, text = replies.pop(0) if len(replies) > 1 else replies[0]
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if text.startswith("<") else "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("DYKO_API_KEY", API_KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), ChatHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def task_path(tmp_path):
    return tmp_path / "lung.toml"


@pytest.fixture
def run_describe(run_cli, server, task_path):
    def run_describe(*replies, extra_args=(), port=server.server_port):
        server.replies = list(replies)
        endpoint = f"http://127.0.0.1:{port}/v1"
        result = run_cli(
            "describe", "LUAD", "LUSC", "-o", task_path, "--endpoint", endpoint, "--model", "m", *extra_args
        )
        assert API_KEY not in result.stdout + result.stderr + (
            task_path.read_text() if task_path.exists() else ""
        )
        return result

    return run_describe


def test_written_task_loads(run_describe, server, task_path):
    wrapped = f"<think>{{hm}}</think>Here it is:\n```json\n{json.dumps(VALID_REPLY)}\n```"
    assert run_describe(make_completion(wrapped), extra_args=["--organ", "left lung"]).exit_code == 0
    task = load_task(task_path)
    assert task.keywords == ("lung",)
    assert task.classes["LUAD"].description == "Glands with mucin."
    assert task.classes["LUSC"].description == 'Nests with "keratin" pearls.'
    assert task_path.read_text().startswith("# Model-written")
    [(path, headers, body)] = server.requests
    assert (path, headers["Authorization"]) == ("/v1/chat/completions", f"Bearer {API_KEY}")
    assert set(body) == {"model", "messages"}
    [message] = body["messages"]
    assert '["LUAD", "LUSC"]' in message["content"]
    assert "left lung" in message["content"]
    assert task_path.name not in message["content"]


def test_openai_environment_credentials_are_not_sent(run_describe, server, monkeypatch):
    monkeypatch.delenv("DYKO_API_KEY")
    for variable in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, "other-service")
    assert run_describe(make_completion(VALID_REPLY)).exit_code == 0
    assert "other-service" not in str(server.requests[0][1])


def test_retries_after_rate_limit_server_error_and_invalid_reply(run_describe, server):
    assert (
        run_describe(
            make_error_response(429),
            make_error_response(503),
            make_completion("Sorry."),
            make_completion(VALID_REPLY),
        ).exit_code
        == 0
    )
    assert "not JSON" in server.requests[3][2]["messages"][0]["content"]


def test_json_is_found_between_other_braces(run_describe, task_path):
    reply = f"For {{each}} class: {json.dumps(VALID_REPLY)} Again: {json.dumps(VALID_REPLY)[:40]}}}"
    assert run_describe(make_completion(reply)).exit_code == 0
    assert load_task(task_path).classes["LUAD"].description == "Glands with mucin."


def test_model_without_json_is_asked_for_each_class(run_describe, server, task_path):
    replies = [
        "The class's stroma is LUAD.\n" * 20,
        "Sure. Here it is:\n\n**Glands** with mucin, e.g. in acini of 0.1 mm. It is common. It",
        f"Nests of cells with keratin pearls, and {'very ' * 30}dense stroma.",
    ]
    result = run_describe(
        *map(make_completion, replies), extra_args=["--organ", "Lung", "--max-tokens", 99, "--json"]
    )
    assert json.loads(result.stdout)["descriptions"] == {
        "LUAD": "Glands with mucin, e.g. in acini of 0.1 mm.",
        "LUSC": "Nests of cells with keratin pearls.",
    }
    assert load_task(task_path).keywords == ("lung", "luad", "lusc")
    assert "Warning: The model does not reply in JSON" in result.stderr
    assert [body["max_tokens"] for _, _, body in server.requests] == [99] * 3
    assert "LUSC" in server.requests[2][2]["messages"][0]["content"]


def test_timeout_is_not_reported_as_a_connection_error(run_describe, monkeypatch):
    monkeypatch.setattr("dyko.knowledge.chat_client.MAX_HTTP_RETRIES", 0)
    monkeypatch.setattr("dyko.knowledge.chat_client.TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent_socket:
        assert "did not reply within 0.2 s" in run_describe(port=silent_socket.getsockname()[1]).stderr


def test_echoed_api_key_is_redacted(run_describe, task_path):
    assert run_describe(make_completion(VALID_REPLY | {"keywords": [API_KEY]})).exit_code == 0
    assert load_task(task_path).keywords == ("[key]",)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((400, ""), "Check that --model"),
        (make_completion(VALID_REPLY | {"keywords": ["<keyword>"]}), "placeholder"),
        (
            make_completion(f"<think>Perhaps this JSON is what they need. {json.dumps(VALID_REPLY)}"),
            "not JSON",
        ),
        (make_completion("I am not able to help with that request."), "same words"),
        (make_error_response(401), "Set DYKO_API_KEY"),
        (make_error_response(404), "Check --model"),
        (make_error_response(429), "rate limit"),
        (make_error_response(500), "Cannot serve key [key] now"),
        ((200, "<html>Welcome</html>"), "did not return a chat completion"),
        ((200, '{"choices": []}'), "did not return a chat completion"),
        ((200, '{"choi'), "did not return a chat completion"),
        (make_completion(None), "not JSON"),
        (make_completion('{"descriptions": {"LUAD": "cut o'), "not JSON"),
        (make_completion(VALID_REPLY | {"keywords": []}), "keywords"),
        (make_completion(VALID_REPLY | {"descriptions": {"LUAD": "Glands."}}), "does not describe LUSC"),
        (
            make_completion(VALID_REPLY | {"descriptions": {"LUAD": "Glands.", "LUSC": " "}}),
            "descriptions.LUSC",
        ),
        (
            make_completion(VALID_REPLY | {"descriptions": {"LUAD": "Glands.", "LUSC": "\ud800"}}),
            "descriptions.LUSC",
        ),
        (
            make_completion(VALID_REPLY | {"descriptions": {"LUAD": "Cancer.", "LUSC": "Cancer."}}),
            "same words",
        ),
        (
            make_completion(VALID_REPLY | {"descriptions": {"LUAD": "Glands.", "LUSC": "very " * 31}}),
            "words for LUSC",
        ),
    ],
)
def test_failure_is_reported_and_keeps_existing_task(run_describe, task_path, reply, message):
    task_path.write_text("edited")
    result = run_describe(reply, extra_args=["--overwrite"])
    assert (result.exit_code, task_path.read_text()) == (2, "edited")
    assert message in result.stderr.splitlines()[-1]


def test_connection_error_is_reported(run_describe, monkeypatch):
    monkeypatch.setattr("dyko.knowledge.chat_client.MAX_HTTP_RETRIES", 0)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        assert "did not respond. Check the URL" in run_describe(port=unused_socket.getsockname()[1]).stderr


def test_existing_task_file_requires_overwrite(run_describe, server):
    assert [
        run_describe(make_completion(VALID_REPLY), extra_args=extra_args).exit_code
        for extra_args in ([], [], ["--overwrite"])
    ] == [0, 2, 0]
    assert len(server.requests) == 2


def test_duplicate_class_is_refused_before_any_request(run_describe, server):
    assert "each once" in run_describe(extra_args=["luad"]).stderr
    assert not server.requests


@pytest.mark.parametrize(
    "endpoint",
    ["localhost:1", f"http://me:{API_KEY}@localhost/v1", f"http://localhost/?key={API_KEY}", "http://[::1"],
)
def test_endpoint_must_be_url_without_credentials(endpoint):
    with pytest.raises(InputError, match="`endpoint` must be an HTTP URL") as exception_info:
        ChatClient(endpoint, "m")
    assert API_KEY not in str(exception_info.value)


def test_api_key_requires_https_for_remote_hosts(monkeypatch):
    monkeypatch.setenv("DYKO_API_KEY", API_KEY)
    monkeypatch.setattr("dyko.knowledge.chat_client.LOOPBACK_HOSTS", ())
    assert ChatClient("https://localhost/v1", "m").model == "m"
    with pytest.raises(InputError, match="unencrypted"):
        ChatClient("http://localhost/v1", "m")
