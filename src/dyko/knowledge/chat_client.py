"""A client of a language model at an OpenAI-compatible endpoint."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from dyko.core.errors import InputError, import_extra
from dyko.core.progress import logger

# Not OPENAI_API_KEY: one service's key must not reach another just because it is in the environment.
API_KEY_VARIABLE = "DYKO_API_KEY"
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
MAX_HTTP_RETRIES = 3
TIMEOUT_SECONDS = 300  # a local model on a CPU is slow
HINTS_BY_STATUS = {
    400: "Check that `model` is spelled as the server names it.",
    401: f"Set {API_KEY_VARIABLE} to a key for this endpoint.",
    403: f"Set {API_KEY_VARIABLE} to a key that may use this model.",
    404: "Check `model`, and that `endpoint` is the base URL, which usually ends in /v1.",
    429: "That is a rate limit or an exhausted quota. Try again later.",
}


@dataclass(frozen=True)
class ChatClient:
    """A client of `model` at `endpoint`. The API key goes only to the endpoint, and never into a message."""

    endpoint: str
    model: str
    max_tokens: int | None = None  # no default, because reasoning counts toward it

    def __post_init__(self) -> None:
        try:
            url = urlsplit(self.endpoint)
            is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or "@" in url.netloc or url.query or not self.endpoint.isprintable():
            raise InputError(
                "`endpoint` must be an HTTP URL without credentials or a query, such as "
                f"http://localhost:11434/v1. A key belongs in {API_KEY_VARIABLE}."
            )
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError(f"`max_tokens` is {self.max_tokens}, expected a positive integer.")
        api_key = _get_api_key()
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError(f"{API_KEY_VARIABLE} has characters that are not printable ASCII. Set it again.")
        if api_key and url.scheme == "http" and url.hostname not in LOOPBACK_HOSTS:
            raise InputError(f"The key would be sent unencrypted. Use https, or unset {API_KEY_VARIABLE}.")

    def send_prompt(self, prompt: str) -> str:
        """Return the reply to `prompt`, or "" if it has no text. Retry on rate limits and server errors."""
        openai = import_extra("openai", "describe")
        try:
            with openai.OpenAI(
                base_url=self.endpoint,
                api_key=_get_api_key() or "none",
                default_headers={"OpenAI-Organization": openai.Omit(), "OpenAI-Project": openai.Omit()},
                max_retries=MAX_HTTP_RETRIES,
                timeout=TIMEOUT_SECONDS,
            ) as client:
                messages = [{"role": "user", "content": prompt}]
                response = client.chat.completions.create(
                    model=self.model, messages=messages, max_tokens=self.max_tokens or openai.Omit()
                )
            text = response.choices[0].message.content
        except openai.APIStatusError as error:
            status = error.status_code
            # Authentication errors quote the key, whole or in part.
            detail = (
                "" if status in (401, 403) else f" Its message: {_redact_api_key(error.message)[:300]!r}."
            )
            hint = HINTS_BY_STATUS.get(status, "Try again later, or check the server's log.")
            raise InputError(f"{self.endpoint} responded with status {status}.{detail} {hint}") from None
        except openai.APITimeoutError:
            raise InputError(
                f"{self.endpoint} did not reply within {TIMEOUT_SECONDS} s. A small model can repeat itself "
                "without end: set `max_tokens`, or try another `model`."
            ) from None
        except openai.APIConnectionError:
            raise InputError(
                f"{self.endpoint} did not respond. Check the URL, and that the server is running."
            ) from None
        except openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError:
            raise InputError(
                f"{self.endpoint} did not return a chat completion. {HINTS_BY_STATUS[404]}"
            ) from None
        reply = _redact_api_key(text) if isinstance(text, str) else ""
        logger.debug("The model replied %r.", reply)
        return reply


def _get_api_key() -> str:
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def _redact_api_key(text: str) -> str:
    # Local servers take a placeholder key such as "x" or "ollama", which may also occur in ordinary text.
    api_key = _get_api_key()
    return text.replace(api_key, "[key]") if len(api_key) >= 8 else text
