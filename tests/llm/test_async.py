"""The interface for asyncio."""

import asyncio

import pytest
from models import live_pages, load, their_logits, token_ids

from fusewright.llm.api import async_stream


async def read(stream):
    return [delta async for delta in stream]


@pytest.mark.parametrize("continuous_batching", [False, True])
@pytest.mark.parametrize("rate", [10**9, 1e-9])
def test_streams_give_what_generate_does_at_any_rate_of_wakes(monkeypatch, continuous_batching, rate):
    monkeypatch.setattr(async_stream, "WAKES_PER_SECOND", rate)
    _, llm = load(continuous_batching=continuous_batching)
    cases = [("One", 9), ("Two é", 5), ("Three", 0)]
    streams = [llm.astream(prompt, max_new_tokens=count) for prompt, count in cases]

    async def read_all():
        return await asyncio.gather(*map(read, streams))

    for (prompt, count), stream, deltas in zip(cases, streams, asyncio.run(read_all()), strict=True):
        wanted = llm.generate(prompt, max_new_tokens=count)
        assert stream.completion == wanted and "".join(delta.text for delta in deltas) == wanted.text
        assert [token for delta in deltas for token in delta.token_ids] == wanted.token_ids
        assert rate > 1 or len(deltas) <= 2  # the first and the last never wait their turn


def test_a_stream_that_is_closed_or_dropped_is_aborted():
    _, llm = load(continuous_batching=True)

    async def begin_two():
        closed, dropped = llm.astream("a"), llm.astream("b")
        await anext(closed), await anext(dropped)
        closed.close()
        assert await read(closed) == [] and closed.completion is None
        return closed._request, dropped._request

    requests = asyncio.run(begin_two())
    assert live_pages(llm) == 0 and [request.finish_reason for request in requests] == ["abort"] * 2


def test_scores_have_the_likeliest_tokens(path):
    (model, llm), ids = load(), token_ids(9)
    scores, wanted = (
        asyncio.run(llm.ascore(ids, top_logprobs=2)),
        their_logits(model, ids)[:-1].log_softmax(1),
    )
    assert scores.logprobs == pytest.approx(wanted[range(8), ids[1:]].tolist(), abs=1e-4)
    assert [list(top) for top in scores.top_logprobs] == wanted.topk(2).indices.tolist()
    assert asyncio.run(llm.ascore(ids[:1])) == ([], [])
