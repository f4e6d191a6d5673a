"""One suite for every machine: kernels run on the GPU if there is one, and else in Triton's interpreter."""

import gc
import importlib.util
import io
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("FUSEWRIGHT_BACKEND", None)
os.environ.setdefault("GALLIVM_PERF", "nopt")  # halves the time that lavapipe takes to compile
os.environ.setdefault("LP_NATIVE_VECTOR_WIDTH", "128")  # quicker again, for the largest shaders
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=12,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# It would mix in the literals of whichever modules a worker has imported, and so vary in spite of the seed.
providers._get_local_constants = lambda: providers._local_constants
pytest.register_assert_rewrite("answers", "support", "webgpu_models")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="every tile and card, and more random cases")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("llama_cpp") or item.get_closest_marker("hub"):
            item.add_marker("slow")
    # The longest go first, so that the workers end together.
    items.sort(key=lambda item: item.path.name != "test_offline_compile.py")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of PyTorch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("kernels") and importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    if item.get_closest_marker("webgpu") and not os.environ.get("FUSEWRIGHT_REQUIRE_TOOLS"):
        from fusewright.webgpu import adapters

        if not adapters():
            pytest.skip("needs wgpu and an adapter")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def frugal():
    """The workers share one GPU, so none keeps what its largest test took."""
    yield
    if torch.cuda.is_available() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def sanitized():
    """Every launch in the interpreter is watched for stray addresses, and for races between blocks."""
    if torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        yield
        return
    import sanitizer

    with pytest.MonkeyPatch.context() as patch:
        sanitizer.watch(patch)
        yield


@pytest.fixture(params=["reference", pytest.param("triton", marks=pytest.mark.kernels)])
def path(request):
    """Runs the test on each code path."""
    import fusewright as fw

    with fw.backend(request.param):
        yield request.param


@pytest.fixture
def run(capsys, monkeypatch):
    """The command line, in this process: `(status, output, errors)`."""
    from fusewright.cli import main

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def engine():
    from fusewright.webgpu import ComputeEngine

    return ComputeEngine()


@pytest.fixture(scope="session")
def baseline():
    """An engine with no optional feature, at WebGPU's default limits."""
    from fusewright.webgpu import ComputeEngine

    return ComputeEngine(baseline=True)


@pytest.fixture(params=["engine", "baseline"])
def each_engine(request):
    return request.getfixturevalue(request.param)
