"""`fusewright serve`, as a process."""

import importlib.util
import json
import re
import signal
import socket

import pytest
from servers import BODIES, CHAT, NAME, command
from support import ROOT, SMOLLM

from fusewright.server import process

LOSING_THE_GPU = """
import sys
from fusewright.cli import main
from fusewright.llm.backends.reference.runner import ReferenceRunner

def decode(self, items, masks, working=ReferenceRunner.decode):
    self.is_lost = getattr(self, "is_lost", False) or len(items[0].request.output_tokens) == 3
    if self.is_lost:
        raise RuntimeError("CUDA error: unspecified launch failure")
    return working(self, items, masks)

ReferenceRunner.decode = decode
sys.exit(main())
"""


@pytest.fixture
def started(monkeypatch):
    """The services that the command would have run."""
    services = []
    monkeypatch.setattr(process.Server, "run_until_stopped", lambda self, _: services.append(self.service))
    monkeypatch.setattr(process, "tune_interpreter", lambda: None)
    monkeypatch.delenv("FUSEWRIGHT_API_KEY", raising=False)
    return services


def test_flags_reach_the_model_and_the_server(run, folder, started, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_API_KEY", "from-env")
    flags = (
        "--max-context 64 --max-batch 2 --max-queue 3 --no-prefix-caching --api-key k --served-model-name m"
    )
    for extra in ([], [*flags.split(), "--speculate", "none"]):
        assert run("serve", folder, "--device", "cpu", "--port", 0, *extra)[0] == 0
    seen = [
        (
            s.settings.model_name,
            s.settings.api_key,
            s.settings.max_queue,
            s.llm.max_context,
            *list(vars(s.llm._frontend.config).values())[:4],
            s.llm._frontend.config.speculation.lookup,
        )
        for s in started
    ]
    assert seen == [
        (folder, "from-env", 1024, 1024, True, True, 256, None, True),
        ("m", "k", 3, 64, True, False, 2, None, False),
    ]


def test_it_warns_when_exposed_with_no_key(run, folder, started, monkeypatch):
    bind = process.bind
    monkeypatch.setattr(process, "bind", lambda host, port: bind("127.0.0.1", 0))
    cases = [[], ["--host", "0.0.0.0", "--api-key", "k"], ["--host", "0.0.0.0"]]
    assert ["warning" in run("serve", folder, "--device", "cpu", *flags)[2] for flags in cases] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--port 70000", "port"),
        ("--api-key=", "API key"),
        ("--max-queue -1", "max_queue"),
        ("--allow-origin localhost:3000", "origin"),
        ("--replicas 0", "replicas"),
        ("--replicas 99 --device cuda", "number of GPUs"),
        ("--replicas 2 --device webgpu", "device"),
    ],
)
def test_a_bad_flag_is_one_line(run, flags, cause, monkeypatch):
    monkeypatch.setattr("fusewright.cli.serve._require_extra", lambda *_: None)  # these never start Ray
    status, _, errors = run("serve", "missing", "--port", 0, *flags.split())
    assert status == 1 and cause in errors.splitlines()[-1]


def test_a_port_in_use_and_a_missing_extra_are_reported_before_loading(run, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in run("serve", "missing", "--port", taken.getsockname()[1])[2]
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "fusewright[serve]" in run("serve", "missing")[2]


@pytest.mark.slow
def test_a_lost_gpu_fails_the_request_and_the_process(folder, tmp_path):
    with command(tmp_path / "log", folder, entry=("-c", LOSING_THE_GPU)) as (child, endpoint):
        assert endpoint.call(CHAT, BODIES[CHAT] | {"max_tokens": 9})[0] == 500
        assert child.wait(60) == 1
    assert "the engine has failed: CUDA error" in (tmp_path / "log").read_text()


@pytest.mark.hub
def test_a_real_model_answers_both_clients_and_sigterm_drains(tmp_path):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    }
    with command(tmp_path / "log", SMOLLM, FUSEWRIGHT_API_KEY="secret-key") as (child, endpoint):
        assert endpoint.call("/v1/models?key=secret-key")[0] == 401
        output = {"format": {"type": "json_schema", "schema": schema}}
        message = endpoint.anthropic.messages.create(
            model=NAME, messages=question, max_tokens=20, output_config=output
        )
        assert "Paris" in json.loads(message.content[0].text)["city"]
        chunks = endpoint.openai.chat.completions.create(
            model=NAME, messages=question, max_tokens=20, stream=True
        )
        next(chunks)
        child.send_signal(signal.SIGTERM)
        choices = [chunk.choices[0] for chunk in chunks]
        assert "Paris" in "".join(choice.delta.content or "" for choice in choices)
        assert choices[-1].finish_reason == "stop" and child.wait(60) == 0
    log = (tmp_path / "log").read_text()
    assert "secret-key" not in log and "France" not in log


@pytest.mark.parametrize(("page", "clients"), [("README.md", 1), ("docs/guides/serving.md", 2)])
def test_the_manuals_clients_are_answered(served, capsys, page, clients):
    [code] = re.findall(r"^```py\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)
    served.say("Scattering.")
    exec(
        code.replace("http://127.0.0.1:8000", served.url).replace(
            "HuggingFaceTB/SmolLM2-135M-Instruct", NAME
        ),
        {},
    )
    assert capsys.readouterr().out == "Scattering." * clients + "\n"
