"""The released interface may be added to, but nothing in it may be removed or changed."""

import argparse
import dataclasses
import json
from pathlib import Path

import pytest
import torch
from released import examples, interface

import fusewright as fw

DATA = Path(__file__).parent / "data"


def assert_compatible(snapshot, current):
    problems = interface.incompatibilities(interface.read(DATA / snapshot), current)
    assert not problems, "\n".join(problems)


def test_names_signatures_attributes_and_flags():
    assert_compatible("interface.txt", interface.describe_all())
    assert {"LLM", "Stream"} <= set(fw.__all__)


@pytest.mark.webgpu
def test_attributes_of_webgpu_objects(engine):
    assert_compatible("interface-webgpu.txt", interface.describe_instances(examples.webgpu_instances(engine)))


@pytest.mark.parametrize("call", ["generate", "generate_batch", "stream", "chat.send", "chat.stream"])
def test_generation_options(call):
    llm = examples.llm()
    method = getattr(llm.chat() if call.startswith("chat.") else llm, call.removeprefix("chat."))
    prompt = ["3"] if call == "generate_batch" else "3"
    options = dict.fromkeys(interface.read(DATA / "generation-options.txt"))  # None means the default
    result = method(prompt, **{**options, "max_new_tokens": 1})
    if isinstance(result, fw.Stream):
        result.close()
    with pytest.raises(TypeError, match="no_such_option"):  # so names are not simply ignored
        method(prompt, no_such_option=None)


def test_backend_variable(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "no such backend")
    with pytest.raises(ValueError, match="FUSEWRIGHT_BACKEND"):
        fw.swiglu(torch.ones(2), torch.ones(2))


@pytest.mark.webgpu
def test_adapter_variable(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_WEBGPU_ADAPTER", "no such adapter")
    with pytest.raises(fw.webgpu.NoAdapterError, match="no such adapter"):
        fw.webgpu.ComputeEngine()


def test_commit_variable(monkeypatch, run):
    monkeypatch.setenv("FUSEWRIGHT_COMMIT", "abc123")
    status, out, _ = run("bench", "swiglu", "--shape", "2,8", "--device", "cpu", "--no-rivals", "--json")
    assert status == 0 and json.loads(out)["machine"]["commit"] == "abc123"


# The checker itself


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        ("(a, b=1, *, c=2)", "(a, b=1, d=0, *, e=0, c=2, **more)", True),
        ("(a, b)", "(a, b=1)", True),
        ("(a, *args)", "(a, *rest, b=1)", True),
        ("(a, *args)", "(a, b=1, *args)", False),
        ("(a, b=1)", "(a)", False),
        ("(a, b=1)", "(a, c=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=None)", "(a, b)", False),
        ("(a, b=1)", "(a, c=0, b=1)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b)", "(b, a)", False),
        ("(*, a=1, b=1)", "(*, b=1, a=1)", False),
        ("(a)", "(a, /)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, **options)", "(a)", False),
        ("(self)", "exists", False),
        ("= 48", "= 72", False),
    ],
)
def test_checker_on_descriptions(old, new, compatible):
    assert (not interface.incompatibilities({"f": old}, {"f": new, "g": "()"})) == compatible


def test_checker_on_classes():
    def described(*fields, **members):
        cls = dataclasses.make_dataclass("C", fields, namespace={"__module__": __name__, **members})
        return interface.describe("C", cls) | interface.describe_instances({"C": cls(1)})

    members = {"size": property(lambda self: 1), "run": lambda self, x: x}
    old = described("a", **members)
    added = ("b", list, dataclasses.field(default_factory=list))
    assert not interface.incompatibilities(old, described("a", added, stop=lambda self: None, **members))
    broken = [problem.split(":")[0] for problem in interface.incompatibilities(old, described("b"))]
    assert sorted(broken) == ["C", "C().a", "C().size", "C.run"]


@pytest.mark.parametrize(
    ("command", "flags", "compatible"),
    [
        ("go", {"--mode": {"choices": "abc", "default": "a"}, "--new": {}}, True),
        ("go", {"--mode": {"choices": "ab", "default": "a"}, "--new": {"required": True}}, False),
        ("go", {"--mode": {"choices": "ab", "default": "a"}, "positional": {}}, False),
        ("go", {"--mode": {"choices": "a", "default": "a"}}, False),
        ("go", {"--mode": {"choices": "ab", "default": "b"}}, False),
        ("go", {"--kind": {"choices": "ab", "default": "a"}}, False),
        ("run", {"--mode": {"choices": "ab", "default": "a"}}, False),
    ],
)
def test_checker_on_command_lines(command, flags, compatible):
    def described(command, flags):
        parser = argparse.ArgumentParser()
        subparser = parser.add_subparsers().add_parser(command)
        for flag, options in flags.items():
            subparser.add_argument(flag, **options)
        return interface.describe_parser(parser)

    old = described("go", {"--mode": {"choices": "ab", "default": "a"}})
    assert (not interface.incompatibilities(old, described(command, flags))) == compatible
