import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttbundle.runtime.engine.greedy import as_greedy, sampling_settings
from ttbundle.runtime.engine.guard import Guard, Rules, refusal

KEYED = Rules(key="k")
PAGE = "http://page.test"
PREFLIGHT = {"origin": PAGE, "access-control-request-method": "POST"}


@pytest.mark.parametrize(
    ("rules", "request_line", "headers", "status"),
    [
        (Rules(), "POST /v1/completions", {}, None),
        (Rules(), "GET /v1/models", {"host": "[::1]:8000"}, None),
        (Rules(), "GET /v1/models", {"host": "LOCALHOST:8000"}, None),
        (Rules(), "POST /v1/completions", {"origin": "http://127.0.0.1:8000"}, None),
        (Rules(), "POST /v1/completions", {"origin": PAGE, "content-type": "text/plain"}, 403),
        (Rules(), "POST /v1/completions", {"origin": "http://127.0.0.1:3000"}, 403),
        (Rules(), "POST /v1/completions", {"origin": "null"}, 403),
        (Rules(), "GET /metrics", {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"}, 403),
        (Rules(), "GET /docs", {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}, None),
        (Rules(), "GET /v1/models", {"host": "page.test:8000"}, 403),
        (Rules(), "GET /v1/models", {"host": "127.0.0.1.page.test"}, 403),
        (Rules(no_auth=True), "POST /v1/completions", {"host": "models.test"}, None),
        (Rules(no_auth=True), "POST /v1/completions", {"host": "page.test", "origin": PAGE}, 403),
        (Rules(origins=[PAGE]), "POST /v1/completions", {"origin": PAGE}, None),
        (Rules(origins=["*"]), "POST /v1/completions", {"origin": PAGE}, None),
        (Rules(), "POST /scale_elastic_ep", {}, 403),
        (Rules(no_auth=True), "POST /scale_elastic_ep", {}, 403),
        (KEYED, "POST /scale_elastic_ep", {"authorization": "Bearer k"}, None),
        (KEYED, "GET /health", {"host": "models.test"}, None),
        (KEYED, "GET /health/../metrics", {}, 401),
        (KEYED, "POST /invocations", {}, 401),
        (KEYED, "OPTIONS /v1/models", {}, 401),
        (KEYED, "GET /metrics", {"authorization": "Bearer é"}, 401),
        (KEYED, "GET /metrics", {"authorization": "bearer k", "host": "models.test"}, None),
        (KEYED, "OPTIONS /v1/completions", PREFLIGHT, 403),
        (KEYED, "OPTIONS /metrics", PREFLIGHT | {"origin": "http://127.0.0.1:8000"}, 401),
        (Rules(key="k", origins=[PAGE]), "OPTIONS /v1/completions", PREFLIGHT, None),
        (Rules(key="k", origins=[PAGE]), "POST /v1/completions", PREFLIGHT, 401),
    ],
)
def test_who_may_call(rules, request_line, headers, status):
    refused = refusal(rules, *request_line.split(), {"host": "127.0.0.1:8000"} | headers)
    assert (refused and refused.status) == status


@pytest.fixture
def call(monkeypatch):
    """Send one request through a guard, to an app that echoes its body."""

    async def echo(scope, receive, send):
        body = (await receive())["body"]
        assert int(dict(scope["headers"]).get(b"content-length", len(body))) == len(body)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})

    def call(settings, body, **scope):
        monkeypatch.setenv("TTBUNDLE_GUARD", json.dumps(settings))
        monkeypatch.delenv("VLLM_API_KEY", raising=False)
        halves = [{"body": body[:5], "more_body": True}, {"body": body[5:]}]
        incoming, sent = halves if settings else [{"body": body}], []

        async def receive():
            return incoming.pop(0)

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []} | scope
        asyncio.run(Guard(echo)(scope, receive, send))
        return sent

    return call


def test_the_model_list_says_which_weights_are_served(call):
    start, _ = call({"identity": {"weights": "abc"}}, b"", method="GET", path="/v1/models")
    assert start["headers"] == [(b"x-ttbundle-weights", b"abc")]


def test_a_page_cannot_open_a_websocket(call):
    sent = call({}, b"", type="websocket", path="/v1/realtime", headers=[(b"origin", PAGE.encode())])
    assert sent == [{"type": "websocket.close", "code": 1008}]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/invocations"])
def test_with_a_drafter_sampling_gets_a_400_that_names_the_profile(call, path):
    start, body = call(
        {"greedy": "refuse", "sampling_profile": "sampling"}, b'{"temperature": 0.7}', path=path
    )
    assert start["status"] == 400
    assert "would ignore temperature" in json.loads(body["body"])["error"]["message"]
    assert "--profile sampling" in json.loads(body["body"])["error"]["message"]


@pytest.mark.parametrize(
    ("mode", "request_body"), [("refuse", {}), ("force", {"temperature": 0.7, "presence_penalty": 1})]
)
def test_with_a_drafter_what_is_served_is_greedy(call, mode, request_body):
    _, body = call({"greedy": mode}, json.dumps({"prompt": "é", **request_body}).encode())
    assert json.loads(body["body"]) == {"prompt": "é", "temperature": 0, "repetition_penalty": 1}


@pytest.mark.parametrize(
    ("settings", "body"), [({}, b'{"temperature": 1}'), ({"greedy": "refuse"}, b"{not json")]
)
def test_other_bodies_reach_vllm_untouched(call, settings, body):
    assert call(settings, body)[1]["body"] == body


@pytest.mark.parametrize(
    ("request_body", "named"),
    [
        ({"temperature": 0, "top_p": 0.9, "seed": 1}, []),
        ({"temperature": 1, "top_k": 1}, []),
        ({"temperature": None, "top_p": 1.0, "n": 1, "frequency_penalty": 0.0}, []),
        ({"top_p": 0.9}, ["top_p"]),
        ({"temperature": "0.7"}, ["temperature"]),
        ({"temperature": 0, "repetition_penalty": 1.1, "n": 2}, ["repetition_penalty", "n"]),
        ({"sampling_params": {"temperature": 1}}, ["temperature"]),
        ({"temperature": 1, "sampling_params": {}}, ["temperature"]),
        ({"response_format": {"type": "text"}, "min_tokens": 0, "tool_choice": "auto", "text": {}}, []),
    ],
)
def test_only_settings_that_would_change_the_answer_count_as_sampling(request_body, named):
    assert sampling_settings(request_body) == named


@pytest.mark.parametrize("mode", ["refuse", "force"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("min_tokens", 5),
        ("allowed_token_ids", [7]),
        ("bad_words", ["a"]),
        ("structured_outputs", {"regex": "a+"}),
        ("response_format", {"type": "json_object"}),
        ("text", {"format": {"type": "json_schema"}}),
        ("tool_choice", "required"),
        ("tool_choice", {"type": "function", "function": {"name": "f"}}),
    ],
)
def test_with_a_drafter_a_limit_on_the_answers_form_is_never_dropped(call, mode, name, value):
    start, body = call({"greedy": mode}, json.dumps({"temperature": 0, name: value}).encode())
    assert start["status"] == 400
    assert f"would ignore {name}." in json.loads(body["body"])["error"]["message"]


NAMES = st.sampled_from(
    ["temperature", "top_p", "top_k", "min_p", "logit_bias", "presence_penalty", "prompt"]
)
SETTINGS = st.dictionaries(NAMES, st.none() | st.floats() | st.text(max_size=3) | st.lists(st.integers()))


@given(SETTINGS | st.fixed_dictionaries({"sampling_params": SETTINGS}))
def test_a_request_made_greedy_asks_for_no_sampling(request_body):
    assert sampling_settings(as_greedy(request_body)) == []
