"""Clients that leave, a full queue, and an engine that fails."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from models import live_pages
from servers import BODIES, CHAT, COMPLETIONS, HI, NAME, RESPONSES, Served, until

from fusewright.server import limits

LONG = {"max_tokens": 900, "ignore_eos": True}
OPEN, ABORTED = "fusewright_open_choices", 'fusewright_choices_total{finish_reason="abort"}'


@contextlib.contextmanager
def held(server):
    """The engine waits in its next step."""
    server.last_request, gate = None, threading.Event()
    server.before_step = lambda _: gate.wait(60)
    try:
        yield
    finally:
        gate.set()


@pytest.mark.filterwarnings("ignore:deprecated")
def test_many_clients_each_get_their_own_answer(served):
    def ask(index):
        chunks = client.completions.create(model=NAME, prompt=prompts[index], max_tokens=24, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    client, prompts, sizes = served.openai, [f"Prompt {i}" * (1 + i) for i in range(16)], []
    wanted = [completion.text for completion in served.llm.generate_batch(prompts, max_new_tokens=24)]
    with ThreadPoolExecutor(16) as pool:
        with held(served):
            answers = pool.map(ask, range(16))
            until(lambda: served.metric(OPEN) == 16)
            served.before_step = lambda items: sizes.append(len(items))
        assert list(answers) == wanted and max(sizes) > 1


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_request_at_the_next_step(served, path, stream):
    aborted, limit = (
        served.metric(ABORTED),
        {"max_output_tokens": 900} if path == RESPONSES else {"max_tokens": 900},
    )
    with held(served):
        connection = served.send(path, BODIES[path] | limit | {"ignore_eos": True, "stream": stream})
        request = until(lambda: served.last_request)
        connection.close()
        until(lambda: served.metric(ABORTED) == aborted + 1)
    assert until(lambda: request.finish_reason) == "abort" and len(request.output_tokens) == 1
    assert served.metric(OPEN) == 0


def test_a_client_that_stops_reading_is_dropped(served, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.05)
    aborted, body = (
        served.metric(ABORTED),
        BODIES[CHAT] | LONG | {"logprobs": True, "top_logprobs": 20, "stream": True},
    )
    with contextlib.closing(served.send(CHAT, body)) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        until(lambda: served.metric(ABORTED) == aborted + 1)
    until(lambda: not served.loop.calls)


@pytest.mark.parametrize("costly", [{"regex": "a"}, {"user": "a" * 5000}, {"n": 2}])
def test_a_slow_preparation_holds_up_no_other_stream(served, monkeypatch, costly):
    astream, entered, gate = served.llm.astream, threading.Event(), threading.Event()

    def slow(prompt, **options):
        if prompt == "slow":
            entered.set()
            gate.wait(60)
        return astream(prompt, **options)

    monkeypatch.setattr(served.llm, "astream", slow)
    with contextlib.closing(
        served.send(COMPLETIONS, {"prompt": "slow", "max_tokens": 1} | costly)
    ) as connection:
        assert entered.wait(60) and served.call(CHAT, BODIES[CHAT])[0] == 200 and served.metric(OPEN)
        gate.set()
        assert connection.getresponse().status == 200


def test_a_full_queue_answers_429_and_then_empties():
    with Served({"max_batch": 1, "prefix_caching": False}, max_queue=1) as server:
        with held(server):
            connections = [server.send(CHAT, BODIES[CHAT]) for _ in range(2)]
            until(lambda: server.metric(OPEN) == 2)
            with pytest.raises(openai.RateLimitError) as raised:
                server.openai.chat.completions.create(model=NAME, messages=HI)
            assert raised.value.response.headers["Retry-After"] and server.call("/health")[0] == 200
        assert [connection.getresponse().status for connection in connections] == [200, 200]
        assert server.call(CHAT, BODIES[CHAT] | {"n": 3})[0] == 200  # an idle server takes any size
        assert live_pages(server.llm) == 0 and server.metric("fusewright_generated_tokens_total") == 5 * 4
        assert server.metric(f'fusewright_requests_total{{route="{CHAT}",status="429"}}') == 1
        assert (
            server.metric("fusewright_tokens_per_step_sum")
            == server.metric("fusewright_tokens_per_step_count")
            > 0
        )


def test_an_error_ends_a_stream_in_its_protocol_and_the_server_goes_on(served, caplog):
    def fail(items):
        if items[0].request.output_tokens:
            raise RuntimeError("a passing fault")

    served.before_step = fail
    assert served.call(CHAT, {"messages": [{"role": "user", "content": "private"}]})[0] == 500
    with pytest.raises(openai.APIError, match="generation failed"):
        list(served.openai.chat.completions.create(model=NAME, messages=HI, stream=True))
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(served.anthropic.messages.create(model=NAME, messages=HI, max_tokens=9, stream=True))
    *_, last = served.openai.responses.create(model=NAME, input="Hi", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    served.reset()
    assert served.call(CHAT, BODIES[CHAT])[0] == served.call("/health")[0] == 200
    assert "a passing fault" in caplog.text and "private" not in caplog.text


def test_a_dead_engine_fails_open_requests_and_stops_the_server(monkeypatch):
    with Served({"max_batch": 1}) as server:
        with held(server):
            connections = [server.send(CHAT, BODIES[CHAT]) for _ in range(3)]
            until(lambda: server.metric(OPEN) == 3)
            monkeypatch.setattr(server.loop, "step", lambda: 1 / 0)
        assert all(connection.getresponse().status == 500 for connection in connections)
        server.thread.join(60)
        assert not server.thread.is_alive() and "ZeroDivisionError" in str(server.server.service.failure)
