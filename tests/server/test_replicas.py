"""Two CPU replicas on a Ray of the command's own."""

import contextlib
import ipaddress
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from servers import COMPLETIONS, NAME, command, until

import fusewright as fw


def replicas_of(child):
    found = set()
    for process in psutil.Process(child.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "ServeReplica" in " ".join(process.cmdline()):
                found.add(process)
    return found


def assert_confined(processes):
    """Every socket is on loopback, and the process that asks for cloud metadata was never started."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert "dashboard.py" not in " ".join(process.cmdline())
            for connection in process.net_connections():
                address = ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                assert address.is_loopback, (process, connection)


@pytest.mark.slow
def test_a_replica_is_killed_under_load(folder, tmp_path):
    prompts = [f"Prompt {index}" for index in range(4)]
    wanted = [c.text for c in fw.load(folder, device="cpu").generate_batch(prompts, max_new_tokens=20)]
    answered, failed, stop = [], [], threading.Event()

    def load(index):
        client = endpoint.openai
        while not stop.wait(0.3 if answered[40:] else 0):
            try:
                text = (
                    client.completions.create(model=NAME, prompt=prompts[index], max_tokens=20)
                    .choices[0]
                    .text
                )
                answered.append(text == wanted[index])
            except openai.APIError:
                failed.append(index)

    def answering():
        """By the start of its process, which is among a replica's metrics."""
        return endpoint.metric("process_start_time_seconds")

    with (
        command(tmp_path / "log", folder, "--replicas", "2") as (child, endpoint),
        ThreadPoolExecutor(4) as pool,
    ):
        family, seen = psutil.Process(child.pid).children(recursive=True), set()
        until(lambda: seen.add(answering()) or len(seen) == 2)
        assert_confined([psutil.Process(child.pid), *family])
        victim, _ = replicas_of(child)
        clients = [pool.submit(load, index) for index in range(4)]
        try:
            until(lambda: len(answered) >= 8)
            victim.kill()
            until(lambda: len(answered) >= 40)
            until(lambda: not stop.wait(0.5) and answering() not in {0, *seen}, 240)
        finally:
            stop.set()
        assert [client.result() for client in clients] and all(answered)
        assert len(failed) <= 2 * len(clients)  # those that it held, and those sent before Ray knew
        assert len(replicas_of(child) - {victim}) == 2

        body = {"prompt": "a", "max_tokens": 900, "ignore_eos": True, "stream": True}
        response = endpoint.send(COMPLETIONS, body).getresponse()
        child.send_signal(signal.SIGTERM)
        assert response.read().endswith(b"[DONE]\n\n") and child.wait(120) == 0
    until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family))


@pytest.mark.slow
def test_the_application_takes_the_arguments_of_serve_run(monkeypatch):
    from fusewright.server import ray_app

    arguments = ray_app.Arguments(model="m", replicas="3", max_context="64", allow_origin="http://localhost")
    monkeypatch.delenv("FUSEWRIGHT_API_KEY", raising=False)
    with pytest.warns(UserWarning, match="FUSEWRIGHT_API_KEY"):
        deployment = ray_app.build(arguments)._bound_deployment
    source, settings, loading = deployment.init_args
    assert (deployment.num_replicas, deployment.ray_actor_options["num_gpus"]) == (3, 1)
    assert (source, settings.allowed_origins) == ("m", ["http://localhost"])
    assert loading == {"device": "cuda", "max_context": 64, "speculate": "auto"}
    assert ray_app.Arguments(model="m", speculate="mtp").speculate == "mtp"
