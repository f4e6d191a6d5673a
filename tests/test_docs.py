"""The manual's samples run, its commands parse, and its links lead somewhere."""

import re
import shlex

import pytest
from support import ROOT, SMOLLM

import fusewright as fw
from fusewright.cli import build_parser

README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/**/*.md"))
PAGES = {page: page.read_text("utf-8") for page in [README, *MANUAL]}
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def samples():
    for page, text in PAGES.items():
        for code in blocks(text, "python"):
            marks = [pytest.mark.hub] * (HUB_NAME in code) + [pytest.mark.webgpu] * ("webgpu" in code)
            yield pytest.param(code, marks=marks, id=page.name)


@pytest.mark.parametrize("code", list(samples()))
def test_a_sample_runs_as_it_stands(code, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    code = re.sub(r"max_new_tokens=\d+", "max_new_tokens=4", code.replace(f'"{HUB_NAME}"', repr(SMOLLM)))
    if SMOLLM != HUB_NAME:  # a local copy has no revisions
        code = code.replace(', revision="main"', "")
    exec(code, names := {})
    assert names["fw"] is fw


@pytest.mark.parametrize("guide", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda page: page.name)
def test_a_guide_opens_with_a_sample_that_is_run(guide):
    """The tests of the server run the `py` samples, which are its clients."""
    assert {"python", "py"} & set(re.findall(r"^```(\w+)", PAGES[guide].partition("\n## ")[0], re.M))


def test_every_command_parses():
    scripts = "".join(block for text in PAGES.values() for block in blocks(text, "sh"))
    commands = re.findall(r"^(?:\./run |\w+=\w+ |.*\| )?fusewright ([^>\n]+)", scripts, re.M)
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
    assert drawn == kept and all(name in " ".join(drawn) for name in ("Fusewright", "vLLM", "llama.cpp"))
    speed = PAGES[ROOT / "README.md"].partition("## Speed")[2].partition("##")[0]
    for unit, text in zip(("tokens/s", "ms"), speed.split("!["), strict=True):
        figures = re.findall(r"(?<= )\d[\d,.]+\d\b", text)
        rows = [line for line in PAGES[ROOT / "docs" / "results.md"].splitlines() if f"| {unit} |" in line]
        assert figures and all(any(f"| {figure} |" in row for row in rows) for figure in figures)


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            file = (page.parent / target).resolve() if target else page
            headings = re.findall(r"^#+ (.+)", PAGES.get(file, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert file.exists() and anchor in ("", *anchors), f"{page.name} links to {target}#{anchor}"


def test_the_readme_links_to_every_page():
    assert [page for page in MANUAL if f"({page.relative_to(ROOT).as_posix()})" not in PAGES[README]] == []


def test_the_messages_that_troubleshooting_quotes_are_ours():
    quoted = re.findall(r'^\| "([^"]+)"', PAGES[ROOT / "docs" / "guides" / "troubleshooting.md"], re.M)
    source = " ".join(file.read_text("utf-8") for file in ROOT.glob("src/**/*.py"))
    assert quoted and [message for message in quoted if message not in source] == []
