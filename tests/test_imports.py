"""What the source may import."""

import ast
import re
import sys
import tomllib

from support import ROOT

PACKAGE = ROOT / "src" / "fusewright"
# A part imports only itself and the parts of earlier layers.
LAYERS = ["runtime", "ops", "nn optim webgpu", "testing llm hf", "__init__", "bench", "cli", "__main__"]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts.split()}
ONLY_FOR_BENCH = {"liger_kernel", "matplotlib"}  # which does without them


def imports():
    """`(file, its part, the dotted name split up)`, also for imports inside functions."""
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((file, part, (prefix + alias.name).split(".")) for alias in node.names)


def test_imports_run_one_way():
    for file, part, (package, *inner) in imports():
        other = inner[0] if inner and inner[0] in DEPTH else "__init__"
        assert package != "fusewright" or other == part or DEPTH[other] < DEPTH[part], (
            f"{file} imports {other}"
        )


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    required = project["dependencies"] + project["optional-dependencies"]["webgpu"]
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in required}
    used = {name[0] for _, part, name in imports() if not (part == "bench" and name[0] in ONLY_FOR_BENCH)}
    assert used - sys.stdlib_module_names - {"fusewright"} == declared
