"""Who may call, and what is refused."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import BODIES, CHAT, COMPLETIONS, HI, MESSAGES, RESPONSES, Served

from fusewright.server import limits

KEY, PAGE = "secret-key", "http://localhost:3000"


@pytest.fixture(scope="module")
def guarded():
    with Served(api_key=KEY, allowed_origins=[PAGE]) as server:
        yield server


def test_every_route_but_health_needs_the_key(guarded):
    for path in [
        *BODIES,
        f"{MESSAGES}/count_tokens",
        "/v1/models",
        "/metrics",
        "/openapi.json",
        "/health/../metrics",
    ]:
        for headers in ({}, {"Authorization": f"Bearer {KEY}x"}, {"X-Api-Key": "é"}):
            status, body = guarded.call(path, BODIES.get(path), headers)
            assert (status, body["error"]["type"]) == (401, "authentication_error")
    assert guarded.call("/health") == (200, {"status": "ok"})
    assert guarded.openai.models.list().data and guarded.anthropic.models.list().data


def test_only_an_allowed_origin_may_call(served, guarded):
    def allowed(server, origin, body=None, **headers):
        headers |= {"Origin": origin, "X-Api-Key": KEY, "Access-Control-Request-Method": "POST"}
        with contextlib.closing(
            server.send(CHAT, body, headers, "POST" if body else "OPTIONS")
        ) as connection:
            response = connection.getresponse()
        return response.status, response.getheader("Access-Control-Allow-Origin")

    assert allowed(guarded, PAGE) == allowed(guarded, PAGE, BODIES[CHAT]) == (200, PAGE)
    for server, origin in [(served, PAGE), (served, "null"), (guarded, PAGE + "1")]:
        assert allowed(server, origin, BODIES[CHAT]) == (403, None) and allowed(server, origin)[1] is None


def test_a_page_whose_name_was_pointed_at_loopback_is_refused(served):
    hosts = ["rebound.example", "localhost.example:80", "localhost:80", "[::1]:80"]
    assert [served.call("/v1/models", None, {"Host": host})[0] for host in hosts] == [403, 403, 200, 200]


def nested(depth):
    return b'{"model": "org/tiny", "prompt": "a", "x": ' + b"[" * depth + b"]" * depth + b"}"


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "body"),
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "body"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (b'{"prompt": "a"}', 400, "model"),
        (b'{"model": "org/tiny", "prompt": "a", "temperature": 1e999}', 400, "temperature"),
        pytest.param(nested(limits.MAX_DEPTH), 400, "nested", id="deep"),
        pytest.param(nested(100_000), 400, "nested", id="deeper"),
        pytest.param({"prompt": [0] * limits.MAX_VALUES}, 413, "values", id="wide"),
    ],
)
def test_a_bad_body(served, body, status, cause):
    answer = served.call(COMPLETIONS, body)
    assert answer[0] == status and cause in answer[1]["error"]["message"]


def test_a_body_may_be_at_the_limit_of_depth_and_have_a_byte_order_mark(served):
    assert served.call(COMPLETIONS, b"\xef\xbb\xbf" + nested(limits.MAX_DEPTH - 1))[0] == 200
    assert served.call(COMPLETIONS, nested(1), {"Content-Type": "text/plain"})[0] == 415


def test_a_large_body_is_refused_unread_or_as_it_grows(served, monkeypatch):
    assert served.call(COMPLETIONS, b"{", {"Content-Length": limits.MAX_BODY_BYTES + 1})[0] == 413
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 100)
    assert served.call(COMPLETIONS, iter([b" " * 60] * 2))[0] == 413


def test_a_body_that_never_ends(served, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.05)
    assert served.call(COMPLETIONS, b"{", {"Content-Length": 2})[0] == 408


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"n": limits.MAX_N + 1}, "n: "),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": "a" * 1100}]},
            "1104 tokens, more than the context of 1024",
        ),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"logit_bias": {"260": 1}}, "logit_bias"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "stop"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"json_schema": {"description": "a" * 100_000}}, "limit"),
        (CHAT, {"json_schema": {}, "response_format": {"type": "json_object"}}, "json_schema"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"min_tokens": 2}, "min_tokens"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": [260]}, "vocabulary"),
        (COMPLETIONS, {"prompt": ["a"] * (limits.MAX_CHOICES + 1)}, "limit"),
        (COMPLETIONS, {"suffix": "a"}, "suffix"),
        (COMPLETIONS, {"tools": [{"type": "function"}]}, "tools"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools.0"),
        (RESPONSES, {"n": 2}, "n: "),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "response_format"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(served, path, fields, cause):
    status, body = served.call(path, BODIES[path] | fields | {"stream": True})
    assert status == 400 and cause in body["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
def test_harmless_fields_are_ignored(served, path):
    fields = {
        "user": "a",
        "metadata": {},
        "service_tier": "auto",
        "best_of": 1,
        "n": 1,
        "stop": None,
        "new": [1],
    }
    assert served.call(path, BODIES[path] | fields)[0] == 200


VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 2, 10**30, 1e-300, 1e300, "", "a", "auto", "text", "function", HI]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "name", "function", "schema", "role", "content", "1"]), inner
        )
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("path", BODIES)
def test_no_value_of_any_field_is_a_server_error(served, path):
    document = served.call("/openapi.json")[1]
    name = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    fields = sorted(document["components"]["schemas"][name.rpartition("/")[2]]["properties"])
    served.before_step = lambda items: [setattr(item.request, "max_computed", 0) for item in items]

    @settings(max_examples=60)
    @given(st.sampled_from(fields), VALUES)
    def check(field, value):
        status, body = served.call(path, BODIES[path] | {field: value})
        assert status in (200, 400, 404) and "server_error" not in json.dumps(body)

    check()
