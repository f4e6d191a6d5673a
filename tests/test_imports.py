"""What the source may import."""

import ast
import graphlib
import re
import sys
import tomllib
from itertools import chain

from support import ROOT

PACKAGE = ROOT / "src" / "fusewright"
# A part imports only itself and the parts of earlier layers.
LAYERS = [
    "runtime",
    "ops",
    "nn optim webgpu",
    "testing llm hf graphs",
    "__init__",
    "server",
    "bench",
    "cli",
    "__main__",
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts.split()}
ONLY_FOR_BENCH = {"liger_kernel", "matplotlib", "vllm"}  # which does without them
ONLY_INDIRECT = {"fusewright", "uvloop"}  # one extra includes another, and uvicorn finds its event loop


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


def module_graph():
    """From each module to the modules of ours that it imports, also lazily or only for typing."""
    modules = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in PACKAGE.rglob("*.py")
    }
    names, graph = {file: name for name, file in modules.items()}, {name: set() for name in modules}
    for file, _, parts in imports():
        prefixes = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
        graph[names[file]].add(next((name for name in prefixes if name in modules), parts[0]))
    return graph


def test_there_is_no_import_cycle():
    graph = module_graph()
    graphlib.TopologicalSorter({name: used - {name} for name, used in graph.items()}).prepare()


def test_the_generators_parts_import_one_way():
    order = ["engine", "text", "models", "loader", "backends", "api"]
    for name, used in module_graph().items():
        own, *others = (re.match(r"fusewright\.llm\.(\w+)|", module)[1] for module in (name, *used))
        assert not own or all(order.index(other) <= order.index(own) for other in others if other), name


def test_the_engine_imports_only_itself_and_the_standard_library():
    engine = {name: used for name, used in module_graph().items() if name.startswith("fusewright.llm.engine")}
    assert "fusewright.llm.engine.scheduler" in engine
    assert set().union(*engine.values()) <= {*engine, *sys.stdlib_module_names}


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    required = chain(project["dependencies"], *extras)
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in required}
    used = {name[0] for _, part, name in imports() if not (part == "bench" and name[0] in ONLY_FOR_BENCH)}
    assert used - sys.stdlib_module_names - {"fusewright"} == declared - ONLY_INDIRECT


def test_kernels_import_their_constants_by_name():
    """Triton leaves `module.CONSTANT` out of a kernel's cache key, so a change would meet the old kernel."""
    for file in PACKAGE.rglob("*.py"):
        tree = ast.parse(file.read_bytes())
        imported = {a.name for node in tree.body if isinstance(node, ast.ImportFrom) for a in node.names}
        for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
            if any("triton.jit" in ast.unparse(decorator) for decorator in function.decorator_list):
                read = re.findall(r"\b([a-z_]+)\.[A-Z_]+\b", ast.unparse(function))
                assert not imported & set(read), f"{file}: {function.name}"
