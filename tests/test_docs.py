"""The manual's samples run, its commands parse, and its links lead somewhere."""

import re
import shlex

import pytest
from support import ROOT, SMOLLM

import fusewright as fw
from fusewright.cli import build_parser

PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def samples():
    for page, text in PAGES.items():
        for code in blocks(text, "python"):
            marks = [pytest.mark.hub] * (HUB_NAME in code) + [pytest.mark.webgpu] * ("webgpu" in code)
            yield pytest.param(code, marks=marks, id=page.name)


@pytest.mark.parametrize("code", list(samples()))
def test_a_sample_runs_as_it_stands(code):
    code = re.sub(r"max_new_tokens=\d+", "max_new_tokens=4", code.replace(f'"{HUB_NAME}"', repr(SMOLLM)))
    if SMOLLM != HUB_NAME:  # a local copy has no revisions
        code = code.replace(', revision="main"', "")
    exec(code, names := {})
    assert names["fw"] is fw


def test_every_command_parses():
    scripts = "".join(block for text in PAGES.values() for block in blocks(text, "sh"))
    commands = re.findall(r"^(?:\./run )?fusewright ([^>\n]+)", scripts, re.M)
    assert len(commands) > 10 and all(
        build_parser().parse_args(shlex.split(c, comments=True)) for c in commands
    )


def renewal(flag):
    """The arguments of the manual's command that has this flag."""
    [line] = re.findall(
        rf"^fusewright (bench --from docs/[^>\n]*{flag}[^>\n]*)", PAGES[ROOT / "docs" / "benchmarks.md"], re.M
    )
    return shlex.split(line)


def test_the_results_page_is_what_the_stored_runs_give(run, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert run(*renewal("--markdown"))[1] == PAGES[ROOT / "docs" / "results.md"]


def test_the_readme_shows_stored_figures(run, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(ROOT)
    fresh = tmp_path / "chart.svg"
    assert run(*renewal("--plot"), "--plot", fresh)[0] == 0
    drawn, kept = (
        re.findall(r">([^<]+)</text>", file.read_text("utf-8"))
        for file in (fresh, ROOT / "docs" / "results" / "chart.svg")
    )
    assert drawn == kept and "Fusewright" in drawn
    headline = PAGES[ROOT / "README.md"].partition("## Speed")[2].partition("![")[0]
    figures = re.findall(r"(?<= )\d[\d,]+\d\b", headline)
    rates = [line for line in PAGES[ROOT / "docs" / "results.md"].splitlines() if "| tokens/s |" in line]
    assert figures and all(any(f"| {figure} |" in line for line in rates) for figure in figures)


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            file = (page.parent / target).resolve() if target else page
            headings = re.findall(r"^#+ (.+)", PAGES.get(file, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert file.exists() and anchor in ("", *anchors), f"{page.name} links to {target}#{anchor}"


def test_every_page_and_every_public_name_can_be_found():
    assert all(f"(docs/{page.name})" in PAGES[ROOT / "README.md"] for page in ROOT.glob("docs/*.md"))
    words = set(re.findall(r"\w+", " ".join(PAGES.values())))
    assert not {*fw.__all__, *fw.nn.__all__} - words
