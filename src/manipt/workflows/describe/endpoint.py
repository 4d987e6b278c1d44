"""A client for OpenAI-compatible chat endpoints, whose errors name the cause and the fix."""

import json
import os
from typing import Any
from urllib.parse import urlsplit

from manipt.utils.errors import ManiptError, format_one_line, require_extra

MAX_CONCURRENT_REQUESTS = 4
RETRY_ADVICE = "repeat the command to continue"
QUOTA_ERRORS = ("insufficient_quota", "credit_balance_exhausted")
RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "class_description",
        "strict": True,
        "schema": {
            "type": "object",
            "properties": {"description": {"type": "string"}},
            "required": ["description"],
            "additionalProperties": False,
        },
    },
}


class ChatClient:
    """Requests descriptions from one model.

    Args:
        base_url: The endpoint, which usually ends in `/v1`.
        model: The model's name on that server.
        key_variable: The environment variable that holds the API key. The default is
            `OPENAI_API_KEY` for OpenAI's own host, and no key for any other.
        timeout: The seconds that the server may spend on one reply.

    Raises:
        ManiptError: If `base_url` is malformed, or the key is missing or invalid.
    """

    def __init__(self, base_url: str, model: str, key_variable: str | None, timeout: float) -> None:
        with require_extra("describe"):
            import openai

        is_openai = _parse_origin(base_url) == ("https", "api.openai.com", 443)
        self._url, self._model = base_url, model
        self._key = _read_key(key_variable or ("OPENAI_API_KEY" if is_openai else None))
        hooks = {"request": [] if is_openai else [self._replace_headers]}
        self._client = openai.OpenAI(
            base_url=base_url,
            api_key=self._key or "none",
            # A server such as Ollama answers concurrent requests one after another.
            timeout=timeout * MAX_CONCURRENT_REQUESTS,
            http_client=openai.DefaultHttpxClient(event_hooks=hooks),
        )

    def request_description(self, question: str) -> str:
        """Return the model's answer to `question`. Rate limits and server errors are retried.

        Raises:
            ManiptError: If the request fails, or the reply is incomplete or violates the schema.
        """
        import openai

        # Some servers only constrain the sampling, and never show the schema to the model.
        prompt = f'{question} Reply in JSON, with one short plain sentence as "description".'
        request = {
            "model": self._model,
            "messages": [{"role": "user", "content": prompt}],
            "response_format": RESPONSE_FORMAT,
        }
        try:
            # The typed call assumes that a body with status 200 is a chat completion.
            text = self._client.post("/chat/completions", body=request, cast_to=str)
        except openai.APIStatusError as error:
            raise self._create_error(error.status_code, _parse_json(error.response.text)) from None
        except openai.APITimeoutError:
            raise ManiptError(
                f"{self._url} did not reply in {self._client.timeout} seconds; raise --timeout, "
                f"then {RETRY_ADVICE}"
            ) from None
        except (openai.OpenAIError, UnicodeError) as error:
            raise ManiptError(
                f"cannot reach {self._url} ({self._quote(str(error.__cause__ or error))}); check "
                f"--base-url and that the server runs, then {RETRY_ADVICE}"
            ) from None
        content = self._extract_content(_parse_json(text))
        description = _get_field(_parse_json(content), "description")
        if not isinstance(description, str):
            raise ManiptError(
                "the reply does not follow the JSON schema in response_format "
                f"({self._quote(content)}); use a server and --model with structured outputs"
            )
        return description

    def _quote(self, text: str) -> str:
        """Return a short excerpt of the server's `text`, without the key, which some echo."""
        text = text.replace(self._key, "***") if self._key else text
        printable = "".join(char if char.isprintable() else " " for char in text[:1000])
        return format_one_line(printable)[:200] if printable.strip() else "no text"

    def _replace_headers(self, request: Any) -> None:
        """The client turns OPENAI_* variables into headers for any host, so all are replaced."""
        headers = {
            "Host": request.url.netloc.decode(),
            "Accept": "application/json",
            "Content-Type": "application/json",
            "Content-Length": str(len(request.read())),
            "User-Agent": "manipt",
        }
        target, base = request.url, self._client.base_url
        if (target.scheme, target.netloc) == (base.scheme, base.netloc):  # False after a redirect.
            headers["Authorization"] = f"Bearer {self._key or 'none'}"
        request.headers.clear()
        request.headers.update(headers)

    def _extract_content(self, body: Any) -> str:
        choices = _get_field(body, "choices")
        choice = choices[0] if isinstance(choices, list) and choices else None
        if error := _get_field(body, "error") or _get_field(choice, "error"):
            code = str(_get_field(error, "code"))
            raise self._create_error(
                int(code) if len(code) == 3 and code.isdecimal() else 200, error
            )
        message, finish_reason = _get_field(choice, "message"), _get_field(choice, "finish_reason")
        if finish_reason == "length":
            raise ManiptError(
                "the model ran out of tokens before it finished its reply; raise the server's "
                f"token limit or choose a --model that reasons less, then {RETRY_ADVICE}"
            )
        if finish_reason in ("abort", "repetition", "error"):
            raise ManiptError(
                f"the server ended the reply early, with finish_reason {finish_reason!r}; "
                f"{RETRY_ADVICE}"
            )
        if finish_reason == "content_filter" or _get_field(message, "refusal"):
            reason = self._quote(str(_get_field(message, "refusal") or "content filter"))
            raise ManiptError(
                f"the model refused to reply ({reason}); try --topic or another --model"
            )
        if not isinstance(message, dict):
            excerpt = self._quote(_extract_message(body))
            raise ManiptError(
                f"{self._url} did not send a chat completion ({excerpt}); "
                "check --base-url, which usually ends in /v1"
            )
        content = message.get("content")
        if isinstance(content, list):  # Reasoning then comes in parts of another type.
            texts = (
                _get_field(part, "text") for part in content if _get_field(part, "type") == "text"
            )
            return "".join(text for text in texts if isinstance(text, str))
        return content if isinstance(content, str) else ""

    def _create_error(self, status: int, body: Any) -> ManiptError:
        error = _get_field(body, "error") or body
        if status == 402 or any(_get_field(error, key) in QUOTA_ERRORS for key in ("type", "code")):
            cause, fix = "says that the quota is used up", "check the account's plan"
        elif status == 429:
            cause, fix = "says that the rate is limited", "wait a while"
        elif status >= 500 or status == 408:
            cause, fix = f"had a server error, status {status}", "wait a while"
        elif status in (401, 403):
            cause, fix = f"denied access, status {status}", "check --api-key-env and its key"
        elif status == 200:
            cause, fix = "reported an error", "wait or resolve it"
        elif "response_format" in str(body):
            cause, fix = "does not accept a JSON schema", "choose a --model with structured outputs"
        else:
            cause, fix = f"rejected the request, status {status}", "check --base-url and --model"
        excerpt = self._quote(_extract_message(body))
        return ManiptError(f"{self._url} {cause} ({excerpt}); {fix}, then {RETRY_ADVICE}")


def _parse_origin(base_url: str) -> tuple[str, str, int]:
    malformed = ManiptError("--base-url must look like https://host/v1, with no key in it")
    try:
        url = urlsplit(base_url)
        port = url.port or {"http": 80, "https": 443}[url.scheme]
        host = (url.hostname or "").encode("idna").decode()
    except ValueError, KeyError:
        raise malformed from None
    is_plain = base_url.isprintable() and set(base_url).isdisjoint(" @?#")
    if url.scheme not in ("http", "https") or not host or not is_plain:
        raise malformed
    return url.scheme, host, port


def _read_key(variable: str | None) -> str:
    """Messages do not name the variable, since users sometimes pass the key in its place."""
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not key:
        raise ManiptError("the environment variable for the API key is not set; export it")
    if not (key.isascii() and key.isprintable()):
        raise ManiptError(
            "the API key holds a line break or a non-ASCII character; export it again"
        )
    return key


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return text


def _get_field(value: Any, name: str) -> Any:
    """Return `value[name]`, or None if the server sent another structure."""
    return value.get(name) if isinstance(value, dict) else None


def _extract_message(body: Any) -> str:
    """Return the error message in `body`, whose key and nesting differ between servers."""
    if isinstance(body, list) and body:
        return _extract_message(body[0])
    nested = _get_field(body, "message") or _get_field(body, "error") or _get_field(body, "detail")
    return _extract_message(nested) if nested else str(body)
