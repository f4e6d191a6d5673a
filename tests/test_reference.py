"""The manual's reference says what the code does: the generated parts are fresh, and the tables are whole."""

import dataclasses
import inspect
import re
import runpy

import pytest
from models import SMALLEST, build, byte_tokenizer
from support import ROOT

import fusewright as fw
from fusewright.llm.api.options import GenerateKwargs
from fusewright.server import Settings, create_app, limits
from fusewright.server.metrics import Metrics

DOCS = ROOT / "docs"


def rows(page, heading=None):
    """The cells of the tables under a heading."""
    text = (DOCS / "reference" / page).read_text("utf-8")
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0] if heading else text
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\|.*", section, re.M)][
        2:
    ]


def names(page, heading=None):
    """What is spelled as code in their first column."""
    return {name for row in rows(page, heading) for name in re.findall(r"`([^`]+)`", row[0])}


@pytest.mark.parametrize("page", ["models.md", "reference/api.md", "reference/command-line.md"])
def test_a_generated_page_is_fresh(page):
    text, renew = (DOCS / page).read_text("utf-8"), runpy.run_path(DOCS / "generate.py")["renew"]
    assert "<!-- generated" in text and renew(text) == text, "run `python docs/generate.py`"


def test_the_arguments_of_load_and_their_defaults():
    listed = {name.strip("`"): default for name, default, _ in rows("options.md", "Arguments of `load`")}
    assert listed == {
        name: "" if p.default is p.empty else f"`{p.default!r}`".replace("'", '"')
        for name, p in inspect.signature(fw.load).parameters.items()
    }


def test_the_options_and_the_fields_of_a_completion():
    assert names("options.md", "Options") == set(GenerateKwargs.__annotations__)
    assert names("options.md", "Fields of `Completion`") == {
        f.name for f in dataclasses.fields(fw.Completion)
    }


def test_the_routes():
    app = create_app(fw.load(build(SMALLEST), device="cpu", tokenizer=byte_tokenizer()), Settings("model"))
    assert names("server.md", "Routes") == {*app.openapi()["paths"], app.openapi_url}


def test_the_metrics():
    ours = [family for family in Metrics().registry.collect() if family.name.startswith("fusewright")]
    assert names("server.md", "Metrics") == {f.name + "_total" * (f.type == "counter") for f in ours}


def test_the_servers_limits():
    stated = {what: value for what, value, _ in rows("server.md", "Limits")}
    assert stated.items() >= {
        ("a body", f"{limits.MAX_BODY_BYTES >> 20} MiB, and {limits.MAX_VALUES:,} JSON values"),
        ("nesting", f"{limits.MAX_DEPTH}"),
        ("messages, parts of one, entries of `logit_bias`", f"{limits.MAX_ITEMS:,}"),
        ("`n`; prompts times `n`", f"{limits.MAX_N}; {limits.MAX_CHOICES}"),
        ("stop strings", f"{limits.MAX_STOP_STRINGS}, of {limits.MAX_STOP_LENGTH} characters"),
        ("a pause in a body", f"{limits.STALL_SECONDS:.0f} s"),
    }


def test_the_variables():
    code = " ".join(
        file.read_text("utf-8") for part in ("src", "tests") for file in (ROOT / part).rglob("*.py")
    )
    assert names("environment.md") == set(re.findall(r"FUSEWRIGHT_[A-Z_]+", code))
