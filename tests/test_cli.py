import dataclasses
import json
import math
import shutil

import pytest
import torch
from models import build, byte_tokenizer
from support import DEVICE, DTYPES, GPU, KERNELS, kernels, python

import fusewright as fw
from fusewright.bench.results import Job, Result
from fusewright.cli import bench, check
from fusewright.ops import specs
from fusewright.runtime.backend import requested_backend


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    build().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def test_generate_uses_the_template_unless_raw(run, folder):
    llm, options = fw.load(folder), {"max_new_tokens": 9, "temperature": 1.0, "seed": 3}
    flags = ("--max-new-tokens", "9", "--temperature", "1", "--seed", "3")
    code, out, err = run("generate", folder, "Hi", *flags)
    assert (code, out) == (0, llm.generate([{"role": "user", "content": "Hi"}], **options).text + "\n")
    assert "9 tokens" in err
    assert run("generate", folder, "Hi", "--raw", *flags)[1] == llm.generate("Hi", **options).text + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_saved_on_windows(run, folder, encoding):
    piped = run("generate", folder, "-", "--max-new-tokens", "9", stdin="é\r\nb\rc".encode(encoding))
    assert piped[:2] == run("generate", folder, "é\nb\nc", "--max-new-tokens", "9")[:2]


def test_a_tokenizer_whose_limit_is_text_is_refused_by_name(run, folder, tmp_path):
    file = shutil.copytree(folder, tmp_path / "model") / "tokenizer_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "model_max_length": "2048"}))
    code, _, err = run("generate", file.parent, "Hi")
    assert code == 1 and "model_max_length must be a number, got '2048'" in err


def test_chat_keeps_history_resets_and_survives_an_error(run, folder):
    chat = fw.load(folder).chat()
    first, second = (chat.send(text, max_new_tokens=5).text for text in ("one", "two"))
    typed = b"one\n\n" + b"x" * 2000 + b"\ntwo\r\n/reset\none\n/exit\nunread\n"
    code, out, err = run("chat", folder, "--max-new-tokens", "5", stdin=typed)
    assert (code, out) == (1, f"{first}\n{second}\n{first}\n")
    assert "more than the context" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("generate", "MODEL", " "), "the prompt is empty"),
        (("generate", "MODEL", "Hi", "--top-p", "2"), "top_p must be from 0 to 1"),
        (
            ("generate", "MODEL", "Hello", "--max-context", "3", "--device", "cpu"),
            "more than the context of 3",
        ),
        (("generate", "/no/such/folder", "Hi"), "neither a folder nor a model"),
        (("check", "nothing"), "nothing is named 'nothing'"),
        (("check", "adamw", "--shape", "3"), "adamw has no --shape"),
        (("bench", "top_k", "--shape", "3,4"), "rows,width,k"),
        (("bench", "--shape", "3,4"), "exactly one NAME"),
        (("bench", "pinn", "--shape", "3"), "pinn has no --shape"),
        (("bench", "--plot", "decode"), "ends in .png, .svg, .pdf"),
        (("bench", "--plot", "/no/such/chart.png"), "no folder /no/such"),
        (("bench", "--from", "/no/such.json"), "/no/such.json"),
        (("bench", "--from", "a.json", "--json"), "takes no --json"),
        (("bench", "decode", "--shape", "huge"), "qwen2.5-1.5b"),
    ],
)
def test_an_error_is_one_line(run, folder, arguments, cause):
    code, out, err = run(*[folder if word == "MODEL" else word for word in arguments])
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("fusewright: error: ") and cause in err


def test_info_says_which_path_and_why(run, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_WEBGPU_ADAPTER", "no such adapter")
    code, out, _ = run("info")
    assert code == 0 and torch.__version__.split("+")[0] in out
    assert ("triton on cuda:0" if GPU else "reference on cpu: kernels need a CUDA GPU") in out
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "reference")
    assert "the reference backend was asked for" in run("info")[1]


@pytest.mark.kernels
def test_check_runs_the_kernels_on_any_machine():
    done = python("-m", "fusewright", "check", "swiglu", "decode", "--dtype", "float16")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"5 of 5 checks match float64 {'on the triton path' if GPU else 'in Triton'}" in done.stdout


@pytest.mark.kernels
def test_check_launches_every_kernel(run):
    with kernels(*KERNELS):
        for arguments in (("--dtype", "float16"), ("linear_cross_entropy", "--dtype", "float32")):
            code, out, _ = run("check", *arguments)
            assert code == 0, out


@pytest.mark.kernels
def test_a_wrong_optimizer_fails_check(run, monkeypatch):
    from fusewright.optim import fused

    monkeypatch.setattr(fused, "log_beta", lambda beta: math.log(beta) * 1.1)
    code, out, _ = run("check", "adamw", "--device", DEVICE)
    assert code == 1 and out.count("MISMATCH") == len(DTYPES), out


@pytest.mark.kernels
def test_a_wrong_kernel_fails_check_and_is_not_timed(run, monkeypatch):
    spec = specs()["swiglu"]

    def swiglu(gate, up):
        return spec.op(gate, up) * (1 if requested_backend() == "reference" else 1.05)

    for command in (check, bench):
        monkeypatch.setattr(command, "specs", lambda: {"swiglu": dataclasses.replace(spec, op=swiglu)})
    code, out, _ = run("check", "swiglu", "--shape", "3x50")
    assert code == 1 and "MISMATCH" in out
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "triton")
    code, out, err = run("bench", "swiglu", "--shape", "3x50")
    assert (code, out) == (1, "") and "is wrong" in err


def test_bench_continues_after_running_out_of_memory(run, monkeypatch):
    def too_large():
        raise torch.OutOfMemoryError("out of memory")

    fine = Job("second", lambda: [Result("swiglu", "small", "µs", 3.0)])
    monkeypatch.setattr(bench, "_jobs", lambda *_: [Job("first", too_large), fine])
    code, out, err = run("bench", "--device", "cpu", "--json")
    assert code == 1 and "first is left out: out of memory" in err
    assert [result["case"] for result in json.loads(out)["results"]] == ["small"]
