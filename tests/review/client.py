"""An HTTP client that acts as one browser tab."""

import time
import uuid

import httpx2

TIMEOUT_SECONDS = 180


def wait_until(get_result):
    """Return the first true result of `get_result`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := get_result()):
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.03)
    return result


class AppClient:
    def __init__(self, url, server=None):
        self.url, self.server, self.client_id = url, server, uuid.uuid4().hex
        self.base_url = url.partition("/?")[0]
        self.http = httpx2.Client(base_url=f"{self.base_url}/api", timeout=TIMEOUT_SECONDS, trust_env=False)
        self.http.get(url).raise_for_status()
        self.read_state()

    def get_json(self, path):
        response = self.http.get(path)
        assert response.is_success, response.text
        return response.json()

    def read_state(self):
        """Update `overview` and `slides`, as the page's event stream does."""
        state = self.get_json("state")
        self.overview, self.slides = state["overview"], {row["id"]: row for row in state["slides"]}
        return self

    def wait_until_idle(self):
        def is_idle():
            self.read_state()
            return not self.overview["activity"] and all(
                row["status"] != "pending" for row in self.slides.values()
            )

        wait_until(is_idle)
        assert not self.overview["model_error"], self.overview["model_error"]
        return self

    def post(self, path, content=None, **body):
        headers = {"X-Client": self.client_id, "X-Revision": str(self.overview["revision"])}
        if content is not None:
            headers["Content-Type"] = "application/octet-stream"
        return self.http.post(path, content=content, json=body if content is None else None, headers=headers)

    def save(self, path, content=None, **body):
        """Post a request that must succeed, and return its JSON."""
        response = self.post(path, content, **body)
        assert response.is_success, response.text
        return response.json()

    def download(self, path, output_path):
        response = self.http.get(path)
        assert response.is_success, response.text
        output_path.write_bytes(response.content)
        return output_path

    @property
    def labels(self):
        return {slide_id: row["label"] for slide_id, row in self.read_state().slides.items() if row["label"]}
