import dataclasses
import io
import json
import math
import os
import shutil
import sys

import pytest
import torch
from models import build, byte_tokenizer
from support import DEVICE, DTYPES, GPU, HOPPER_KERNELS, IS_HOPPER, KERNELS, ROOT, kernels, python

import fusewright as fw
from fusewright.bench import catalog
from fusewright.bench.check import EXTRA_CHECKS
from fusewright.bench.results import Job, Result
from fusewright.bench.shapes import TINY, TINY_MOE
from fusewright.cli import build_parser, check, main, parser, selection
from fusewright.cli.stdin import read_messages
from fusewright.ops import specs
from fusewright.ops.quantized_linear.weight import FORMATS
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


def test_piped_text_goes_before_the_prompt(run, folder, monkeypatch):
    sent, stream = [], fw.Chat.stream
    monkeypatch.setattr(fw.Chat, "stream", lambda c, text, **k: sent.append(text) or stream(c, text, **k))
    for prompt, piped in [(["Sum up."], b"one\ntwo\n"), ([], b"one\n"), (["Sum up."], b"\n")]:
        assert run("generate", folder, "-n", "1", *prompt, stdin=piped)[0] == 0
    assert sent == ["one\ntwo\n\nSum up.", "one\n", "Sum up."]


def test_flags_reach_load_and_the_options(run, folder, monkeypatch):
    seen, load, stream = {}, fw.load, fw.Chat.stream
    monkeypatch.setattr(fw, "load", lambda source, **k: seen.update(k) or load(source, device="cpu"))
    monkeypatch.setattr(fw.Chat, "stream", lambda c, text, **k: seen.update(k) or stream(c, text, **k))
    flags = "--max-tokens 2 --dtype bf16 --revision v2 --cache-gib 0.5 --presence-penalty 1 --top-k -1"
    code, _, err = run("generate", folder, "Hi", *flags.split(), "--frequency-penalty", "-1", "--no-think")
    wanted = {"max_new_tokens": 2, "dtype": "bfloat16", "revision": "v2", "cache_gib": 0.5, "top_k": -1}
    wanted |= {"presence_penalty": 1, "frequency_penalty": -1}
    assert code == 0 and {name: seen[name] for name in wanted} == wanted
    assert seen["chat_template_kwargs"] == {"enable_thinking": False} and "--no-think does nothing" in err


def test_the_parsers_choices_are_the_librarys():
    assert parser.QUANTIZATIONS == tuple(FORMATS) and set(parser.DTYPE_ALIASES.values()) == set(
        selection.DTYPES
    )
    assert build_parser().parse_args(["check", "--dtype", "fp16"]).dtype == "float16"


def test_every_flag_has_help():
    [commands] = (action.choices for action in build_parser()._actions if action.choices)
    assert all(action.help for command in commands.values() for action in command._actions)


@pytest.mark.parametrize("command", [(), ("generate",), ("bench",)])
def test_help_does_not_import_torch(command):
    done = python("-X", "importtime", "-m", "fusewright", *command, "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("usage: fusewright") and "argparse" in imported
    assert not imported & {"torch", "transformers", "numpy", "rich"}


@pytest.mark.parametrize(("code", "shown"), [(0x1B, r"\x1b"), (0x07, r"\x07"), (0x08, r"\x08")])
def test_a_models_control_characters_reach_a_pipe_and_no_terminal(run, folder, monkeypatch, code, shown):
    [token], stream = byte_tokenizer().encode(chr(code), add_special_tokens=False), fw.LLM.stream
    monkeypatch.setattr(fw.LLM, "stream", lambda *a, **k: stream(*a, **k, logit_bias={token: 100}))
    assert run("generate", folder, "Hi", "--raw", "-n", "2")[1] == chr(code) * 2 + "\n"
    monkeypatch.setattr(sys, "stdout", terminal := io.StringIO())
    terminal.isatty = lambda: True
    assert main(["generate", folder, "Hi", "--raw", "-n", "2"]) == 0
    assert terminal.getvalue() == shown * 2 + "\n"


def test_escape_codes_in_files_are_spelled_out(run, tmp_path):
    document, code = json.loads((ROOT / "tests/data/bench-format-1.json").read_bytes()), "\x1b[2J\x9b"
    document["machine"]["dtype"] = code
    document["results"][0] |= {"case": code, "rivals": {code: 1.0}}
    (file := tmp_path / "run.json").write_text(json.dumps(document))
    outputs = [run("bench", "--from", file, *flags)[1] for flags in ((), ("--markdown",))]
    for text in (*outputs, run("bench", "--from", tmp_path, "--plot", tmp_path / code / "a.png")[2]):
        assert r"\x1b[2J\x9b" in text and not {"\x1b", "\x9b"} & set(text)


def test_chat_has_help_and_says_what_to_do_when_the_context_is_full(run, folder):
    typed = b"/help\none\ntwo\n/reset\none\n"
    code, _, err = run("chat", folder, "--max-context", "16", "--ignore-eos", stdin=typed)
    assert code == 1 and "/exit" in err and err.count("has filled the context; /reset") == 2
    assert "earlier turns count towards the context; /reset" in err


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
@pytest.mark.parametrize(
    ("typed", "message"),
    [("  a\n\n  b\n", "  a\n\n  b"), ('"""a\n/reset\nb"""\n', "a\n/reset\nb"), ("a\n/exit\n", "a")],
)
def test_pasted_lines_are_one_message(monkeypatch, typed, message):
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keys.write(typed.encode())
        assert next(read_messages(["/exit", "/reset"])) == message


@pytest.mark.parametrize("installed", [True, False])
def test_only_a_missing_package_is_recommended(monkeypatch, caplog, installed):
    from fusewright.llm.api import loading

    monkeypatch.setattr(loading.importlib.util, "find_spec", lambda name: object() if installed else None)
    loading._warn_of_reference_path.__wrapped__(torch.device("cpu"))
    assert "reference path" in caplog.text and ("pip install" in caplog.text) != installed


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
        (("generate", "MODEL"), "there is no prompt"),
        (("generate", "MODEL", "Hi", "--raw", "--no-think"), "--no-think needs the chat template"),
        (("generate", "MODEL", " "), "the prompt is empty"),
        (("generate", "MODEL", "Hi", "--top-p", "2"), "top_p must be from 0 to 1"),
        (
            ("generate", "MODEL", "Hello", "--max-context", "3", "--device", "cpu"),
            "more than the context of 3",
        ),
        (("generate", "/no/such/folder", "Hi"), "neither a folder nor a model"),
        (("check", "nothing"), "nothing is named 'nothing'"),
        (("check", "adamw", "--shape", "3"), "adamw has no --shape"),
        (("bench", "top_k", "--shape", "3,4"), "rows,columns,k"),
        (("bench", "--shape", "3,4"), "exactly one NAME"),
        (("bench", "pinn", "--shape", "3"), "pinn has no --shape"),
        (("bench", "--plot", "decode"), "ends in .png, .svg, .pdf"),
        (("bench", "--plot", "/no/such/chart.png"), "no folder /no/such"),
        (("bench", "--from", "/no/such.json"), "/no/such.json"),
        (("bench", "--from", "a.json", "--json"), "takes no --json"),
        (("bench", "--all"), "--all needs --save"),
        (("bench", "--save", "a.jsonl"), "either --all or the names"),
        (("bench", "--all", "--save", "a.jsonl", "--json"), "--save takes no"),
        (("bench", "--all", "--save", "/no/such/a.jsonl"), "no folder /no/such"),
        (("bench", "ffn", "--save", "a.jsonl"), "ops:ffn"),
        (("bench", "--headline"), "needs --from and --plot"),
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
    count = len(specs()["swiglu"].cases) + len(TINY | TINY_MOE)
    where = "on the triton path" if GPU else "in Triton"
    assert f"{count} of {count} checks match float64 {where}" in done.stdout


@pytest.mark.kernels
@pytest.mark.slow
def test_check_launches_every_kernel(run, pytestconfig):
    if GPU and not pytestconfig.getoption("exhaustive"):
        pytest.skip("one worker would compile hundreds of kernels in turn")
    with kernels(*KERNELS - (set() if IS_HOPPER else HOPPER_KERNELS)):
        for arguments in (
            ("--dtype", "float16"),
            ("linear_cross_entropy", "ffn", "--dtype", "float32"),
            ("mhc_pre", "--dtype", "bfloat16"),
        ):
            code, out, _ = run("check", *arguments)
            assert code == 0, out


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in EXTRA_CHECKS if IS_HOPPER or name != "mhc_pre"])
def test_the_checks_beyond_the_specs_pass_on_a_gpu(name):
    with kernels():
        results = list(EXTRA_CHECKS[name](DTYPES[-1], DEVICE))
    assert results and [str(result.comparison) for result in results if not result.comparison] == []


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

    for command in (check, catalog):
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
    monkeypatch.setattr(catalog, "jobs", lambda *_: [Job("first", too_large), fine])
    code, out, err = run("bench", "--device", "cpu", "--json")
    assert code == 1 and "first is left out: out of memory" in err
    assert [result["case"] for result in json.loads(out)["results"]] == ["small"]
