"""`manipt describe` through the real client, against a local server."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from manipt.cli import main
from manipt.models.open_clip_files import get_tokenizer
from manipt.workflows.describe.table import truncate_to_context

from .support import write_image

KEY = "sk-not-a-real-key"


@contextmanager
def serve_endpoint():
    """Answers with the question; `status` maps a question to its status, and `body` overrides."""
    state = SimpleNamespace(requests=[], headers="", status=lambda question: 200, body=None)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            question, key = body["messages"][0]["content"], self.headers["Authorization"]
            state.requests.append((question, key))
            state.headers += str(self.headers)
            status = state.status(question)
            state.response_format = body["response_format"]
            answer = create_completion(json.dumps({"description": f"\n{question}"}))
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            content = json.dumps(answer if status == 200 else {"error": f"bad {key}"}).encode()
            if state.body is not None:
                content = (
                    state.body if isinstance(state.body, bytes) else json.dumps(state.body).encode()
                )
            if status == 307:
                self.send_header("Location", state.location)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *arguments): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        yield state
        server.shutdown()


@pytest.fixture
def llm():
    with serve_endpoint() as state:
        yield state


def create_completion(content, finish_reason="stop", **fields):
    return {
        "choices": [{"message": {"content": content, **fields}, "finish_reason": finish_reason}]
    }


@pytest.fixture
def describe(llm, tmp_path):
    def run(*flags):
        arguments = ["describe", "--classes", "sea_lake", "{cat}", "--count", "3", "--model", "any"]
        main([*arguments, "--base-url", llm.url, "--output", str(tmp_path / "d.json"), *flags])
        return json.loads((tmp_path / "d.json").read_text())

    return run


def test_resumes_after_a_failure_and_redacts_the_key(describe, llm, monkeypatch, tmp_path):
    monkeypatch.setenv("MY_KEY", KEY)
    llm.status = lambda question: 401 if "cat" in question else 200
    with pytest.raises(SystemExit, match=r"bad Bearer \*\*\*"):
        describe("--api-key-env", "MY_KEY")
    llm.status, llm.requests = lambda question: 200, []
    table = describe("--api-key-env", "MY_KEY")
    assert [key for _, key in llm.requests] == [f"Bearer {KEY}"] * 3
    assert {name: len(set(texts)) for name, texts in table.items()} == {"sea lake": 3, "{cat}": 3}
    assert table["{cat}"][0].startswith('What does "{cat}" look like?')
    assert KEY not in (tmp_path / "d.json").read_text()


def test_client_retries_and_sends_no_openai_variable_to_another_host(describe, llm, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv(
        "OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nauthorization: {KEY}\nAccept: {KEY}"
    )
    llm.status = lambda question: 429 if [q for q, _ in llm.requests].count(question) == 1 else 200
    assert len(describe()["sea lake"]) == 3
    assert [key for _, key in llm.requests] == ["Bearer none"] * 12
    assert KEY not in llm.headers


def test_a_redirect_to_another_server_does_not_carry_the_key(describe, llm, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    with serve_endpoint() as other:
        llm.status, llm.location = lambda question: 307, f"{other.url}/chat/completions"
        assert len(describe("--api-key-env", "MY_KEY")["sea lake"]) == 3
    assert KEY in llm.headers
    assert KEY not in other.headers


@pytest.mark.parametrize(
    "content",
    [
        '{"accuracy": 1}',
        "[1, 2]",
        "my notes",
        '{"train": ["a.jpg", "b.jpg"], "test": ["c.jpg"]}',
        '{"sea lake": ["sea lake/photo 1.jpg"]}',
        '{"include": ["src"], "todo": ["buy some milk"]}',
        '{"recent": []}',
    ],
)
def test_another_kind_of_file_is_not_overwritten(
    describe, llm, tmp_path, assert_cli_error, content
):
    (tmp_path / "d.json").write_text(content)
    assert_cli_error(describe, "another --output")
    assert (tmp_path / "d.json").read_text() == content
    assert not llm.requests


def test_descriptions_of_other_classes_are_kept_and_blanks_do_not_count(describe, tmp_path):
    (tmp_path / "d.json").write_text('{"dog": ["A furry animal."]}')
    assert describe()["dog"] == ["A furry animal."]
    (tmp_path / "d.json").write_text('{"Sea_Lake": ["wet", " "]}')
    table = describe()
    assert {key: len(texts) for key, texts in table.items()} == {"Sea_Lake": 4, "{cat}": 3}


def test_a_complete_file_in_another_case_needs_no_request(llm, tmp_path):
    for label, name in enumerate(("Red", "Green")):
        for seed in range(3):
            write_image(tmp_path / f"photos/{name}/{seed}.jpg", label, seed)
    (output := tmp_path / "d.json").write_text(text := '{"red": ["A disc."], "GREEN": ["A disc."]}')
    arguments = ["describe", "--source", tmp_path / "photos", "--output", output, "--count", 1]
    main([*map(str, arguments), "--base-url", llm.url, "--model", "any"])
    assert (llm.requests, output.read_text()) == ([], text)


DISC = "A red disc on grey."


def test_request_has_a_schema_and_only_its_field_is_saved(describe, llm):
    reply = json.dumps({"description": DISC})
    parts = [{"type": "thinking", "text": "Hm."}, {"type": "text", "text": reply}]
    for count, content in enumerate((reply, parts), 1):
        llm.body = create_completion(content, reasoning_content="Hm.")
        assert describe("--count", str(count))["sea lake"] == [DISC] * count
    assert llm.response_format["json_schema"]["schema"]["required"] == ["description"]


def test_timeout_allows_for_a_server_that_answers_sequentially(describe, llm):
    lock = threading.Lock()

    def wait_in_queue(question):
        with lock:
            time.sleep(0.4)
        return 200

    llm.status = wait_in_queue
    assert len(describe("--count", "2", "--timeout", "1")["sea lake"]) == 2
    assert len(llm.requests) == 4  # The last one waited 1.6 seconds, and was not retried.


@pytest.mark.parametrize(
    ("status", "body", "phrases"),
    [
        (429, {"error": {"message": "slow down"}}, ["rate is limited", "slow down", "wait"]),
        (429, {"error": {"message": "pay", "code": "insufficient_quota"}}, ["quota is used up"]),
        (503, b"<html>busy " + b"x" * 9000, ["server error", "503", "busy", "wait"]),
        (404, [{"error": {"message": "no such model"}}], ["(no such model)", "--model"]),
        (200, {"error": {"message": "model is still loading"}}, ["(model is still loading)"]),
        (200, {"error": {"message": "upstream", "code": 429}}, ["rate is limited", "upstream"]),
        (200, b"<html>welcome", ["chat completion", "welcome", "--base-url"]),
        (200, {"choices": [None]}, ["chat completion"]),
        (200, create_completion("", "length"), ["ran out of tokens"]),
        (200, create_completion("The user wants red. So I", "length"), ["ran out of tokens"]),
        (200, create_completion(None, refusal="not allowed"), ["refused", "not allowed"]),
        (429, {"error": {"type": "insufficient_quota", "code": "other"}}, ["quota is used up"]),
        (429, {"error": {"code": "credit_balance_exhausted"}}, ["quota is used up"]),
        (400, {"error": {"message": "bad response_format"}}, ["does not accept a JSON schema"]),
        (200, create_completion('{"description": "A red"}', "abort"), ["early", "abort"]),
        (
            200,
            create_completion('{"description": "A red red"}', "repetition"),
            ["early", "repetition"],
        ),
        (200, create_completion(None), ["JSON schema"]),
        (200, create_completion('{"description": "A red'), ["JSON schema"]),
        (200, create_completion("Sure! A red disc."), ["JSON schema", "Sure!"]),
        (200, create_completion('{"description": " ... "}'), ["no description"]),
    ],
)
def test_error_message_names_the_cause_and_nothing_is_saved(
    describe, llm, tmp_path, status, body, phrases
):
    llm.status, llm.body = lambda question: status, body
    with pytest.raises(SystemExit) as stop:
        describe("--count", "1")
    message = stop.value.code
    assert [message.count(phrase) for phrase in phrases] == [1] * len(phrases)
    assert "--api-key-env" not in message
    assert len(message) < 400
    assert not (tmp_path / "d.json").exists()


@pytest.mark.parametrize(
    "url", ["127.0.0.1/v1", "http://[", "http://127.0.0.1:port", "http:///v1", "http://k@127.0.0.1"]
)
def test_malformed_base_url_is_rejected(describe, assert_cli_error, url):
    assert_cli_error(lambda: describe("--base-url", url), "--base-url must look like")


def test_long_description_is_truncated_to_the_context_length():
    assert truncate_to_context("Short one.\nThen " + "long " * 99 + "one.") == "Short one."
    assert len(get_tokenizer().encode(truncate_to_context("word " * 99))) == 75
