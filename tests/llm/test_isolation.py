"""Generation beside the rest of the process: Ctrl-C, forks, threads and other models."""

import gc
import os
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import build, live_pages, load, their_tokens
from support import DEVICE, python

import fusewright as fw


@pytest.mark.parametrize("shared", [False, True])
def test_ctrl_c_at_any_line_leaves_everything_working(shared):
    model, llm = load(continuous_batching=shared, prefix_caching=shared)
    chat, interrupted = llm.chat(), 0
    calls = [
        lambda _: llm.generate([1, 2], max_new_tokens=3),
        lambda chat: list(chat.stream("Hi", max_new_tokens=2)),
    ]
    stream = torch.cuda.current_stream() if DEVICE.type == "cuda" else None
    for call in calls:
        call(chat)
        for line in range(1, 10_000, 2):
            remaining = [line]

            def trace(frame, event, arg, remaining=remaining):
                if event == "line":
                    remaining[0] -= 1
                    if remaining[0] == 0:
                        raise KeyboardInterrupt
                return (
                    trace
                    if "fusewright/llm/" in frame.f_code.co_filename
                    and "prompts" not in frame.f_code.co_filename
                    else None
                )

            chat.messages.clear()
            sys.settrace(trace)
            try:
                call(chat)
                break
            except KeyboardInterrupt:
                interrupted += 1
            finally:
                sys.settrace(None)
            assert not torch.is_inference_mode_enabled() and (
                stream is None or torch.cuda.current_stream() == stream
            )
    assert interrupted > 100
    assert llm.generate([1, 2], max_new_tokens=3).token_ids == their_tokens(model, [1, 2], 3)
    assert chat.send("Ho", max_new_tokens=3) == llm.generate(chat.messages[:-1], max_new_tokens=3)
    del chat
    gc.collect()
    assert live_pages(llm) == 0


@pytest.mark.parametrize("shared", [False, True])
def test_a_dropped_chat_frees_its_pages(shared, path):
    _, llm = load(continuous_batching=shared)
    (chat := llm.chat()).send("Hi", max_new_tokens=1)
    assert live_pages(llm) == 1
    del chat
    assert live_pages(llm) == 0


def test_a_dropped_model_frees_its_weights_and_its_thread():
    before, llm = set(threading.enumerate()), fw.load(build(), device=DEVICE, quantize="int8")
    llm.generate([1], max_new_tokens=2)
    [thread], weights = set(threading.enumerate()) - before, weakref.ref(llm._frontend.model.weights)
    del llm
    thread.join(30)
    assert not thread.is_alive() and weights() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_works_when_idle_and_is_refused_during_generation_and_exit_is_clean():
    script = """
import os, torch, fusewright as fw
from fusewright.bench.shapes import TINY, random_model
torch.set_num_threads(1)
llm = fw.load(random_model(TINY["tiny-llama"], torch.float32, "cpu"), device="cpu", continuous_batching=True)

def in_a_child():
    if os.fork() == 0:
        try:
            print(llm.generate([1], max_new_tokens=2) == expected, flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

expected = llm.generate([1], max_new_tokens=2)
in_a_child()
progress = llm.stream([1])._progress
next(progress)
in_a_child()
"""
    done = python("-W", "ignore", "-c", script)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("True\nthis process was forked while the model was generating")


@pytest.mark.gpu
def test_a_capture_leaves_dropout_alone_and_survives_a_synchronize(monkeypatch):
    from fusewright.runtime import cuda_driver

    (model, llm), capture, outcomes = load(), cuda_driver.capture, []
    x = torch.ones(99, device=DEVICE)
    torch.dropout(x, 0.5, True)
    disturbances = [torch.cuda.synchronize, lambda: torch.dropout(x, 0.5, True)]

    def disturbed(launch_all):
        def launch_and_disturb():
            with ThreadPoolExecutor(1) as other:
                outcomes.append(other.submit(disturbances.pop(0)).exception())
            launch_all()

        return capture(launch_and_disturb)

    monkeypatch.setattr(cuda_driver, "capture", disturbed)
    assert llm.generate([1, 2], max_new_tokens=9).token_ids == their_tokens(model, [1, 2], 9)
    assert len(outcomes) == 2 and outcomes[1] is None


@pytest.mark.gpu
def test_forty_models_have_forty_streams():
    model = build()
    llms = [fw.load(model) for _ in range(40)]
    assert len({llm._frontend.engine().loop.runner.stream.cuda_stream for llm in llms}) == 40
    random.Random(0).shuffle(llms)
    with ThreadPoolExecutor(8) as pool:
        done = list(pool.map(lambda llm: llm.generate([1, 2], max_new_tokens=20).token_ids, llms))
    assert done == [their_tokens(model, [1, 2], 20)] * 40
