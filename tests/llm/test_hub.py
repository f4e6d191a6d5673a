"""Loading from a Hub that is up, down, overloaded or closed to us."""

import json
import re

import huggingface_hub
import pytest
from gguf_models import byte_level, write_tiny
from mock_hub import REPO, TOKEN, mock_hub
from models import END, build, byte_tokenizer

import fusewright as fw
from fusewright.llm.loader.sources import open_checkpoint

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    build().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END, "max_new_tokens": 3}))
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(tmp_path, files):
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish(files | {"train.json": b"[", "pytorch_model.bin": b""})
        yield hub


@pytest.fixture
def gguf_file(tmp_path):
    """Makes a file's bytes, told apart by its context length."""
    return lambda context: write_tiny(
        tmp_path / "m.gguf", byte_level() | {"llama.context_length": context}
    ).read_bytes()


def answer(**options):
    return fw.load(REPO, device="cpu", **options).generate(HI)


def cut_off(hub, how, monkeypatch):
    if how == "offline":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    elif how in ("gated", "private"):
        hub.access = how
    else:
        hub.failures[""] = how


@pytest.mark.parametrize("is_mirror", [False, True])
def test_only_the_models_files_are_fetched(hub, is_mirror):
    hub.is_mirror = is_mirror
    assert len(answer().token_ids) == 3
    assert not [path for path in hub.requests if path.endswith(("train.json", ".bin"))]


@pytest.mark.parametrize("status", [429, 503, None])
@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors", "/tree/"]
)
def test_a_failed_request_is_not_a_missing_file(hub, name, status):
    if name == "/tree/":  # with files in the cache, their own list stands in
        hub.failures[name], source = status, f"{REPO}:Q8_0"
    else:
        hub.failures[f"{name}$"], source = status, REPO
    with pytest.raises(ConnectionError, match=f"HTTP {status}" if status else "unreachable") as caught:
        fw.load(source)
    assert "\n" not in str(caught.value) and name.replace("/tree/", "list") in str(caught.value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("how", [None, 429, 503, "offline", "gated", "private"])
@pytest.mark.parametrize("has_generation_config", [True, False])
def test_a_cached_model_loads_at_once(hub, files, how, has_generation_config, monkeypatch):
    if not has_generation_config:
        config = json.dumps(json.loads(files["config.json"]) | {"max_new_tokens": 2}).encode()
        hub.publish(
            {k: v for k, v in files.items() if k != "generation_config.json"} | {"config.json": config}
        )
    online = answer()
    cut_off(hub, how, monkeypatch)
    hub.requests.clear()
    assert answer() == online
    assert len(hub.requests) <= 1 and hub.waited == 0


def test_a_cache_with_gaps(hub, files):
    """As `hf download` leaves it, with no record of which other files exist."""
    for name in files.keys() - {"generation_config.json", "model.safetensors"}:
        huggingface_hub.hf_hub_download(REPO, name)
    hub.failures[""] = 503
    with pytest.raises(ConnectionError, match=r"generation_config\.json .* HTTP 503"):
        fw.load(REPO)
    hub.failures[""] = None
    with (
        pytest.warns(UserWarning, match=r"without generation_config\.json, which is not cached"),
        pytest.raises(ConnectionError, match=r"model\.safetensors.*unreachable"),
    ):
        fw.load(REPO)


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("gated", PermissionError, "is gated: accept its licence.*hf auth login"),
        ("private", FileNotFoundError, "if it is private, run `hf auth login`"),
        (403, PermissionError, "denied.*hf auth login"),
        ("offline", FileNotFoundError, "HF_HUB_OFFLINE is set"),
    ],
)
def test_no_access_says_what_to_do(hub, how, error, message, monkeypatch):
    cut_off(hub, how, monkeypatch)
    with pytest.raises(error, match=message):
        fw.load(REPO)
    if how in ("gated", "private"):
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        assert len(answer().token_ids) == 3


def test_a_revision_chooses_every_file(hub, files):
    changed = {"chat_template.jinja": b"older", "additional_chat_templates/tool_use.jinja": b"tools"}
    commit = hub.publish(files | changed | {"generation_config.json": b'{"max_new_tokens": 1}'}, "v1")
    for failures in ({}, {"": None}):
        hub.failures = failures
        for revision in ("v1", commit):
            llm = fw.load(REPO, device="cpu", revision=revision)
            assert llm.tokenizer.chat_template == {"default": "older", "tool_use": "tools"}
            assert len(llm.generate(HI).token_ids) == 1
    assert not [path for path in hub.requests if "/main" in path]


def test_bad_revisions(hub, tmp_path):
    with pytest.raises(FileNotFoundError, match="no branch, tag or commit 'v9'"):
        fw.load(REPO, revision="v9")
    with pytest.raises(TypeError, match="revision must be"):
        fw.load(REPO, revision=1)
    for source in (tmp_path, write_tiny(tmp_path / "m.gguf", byte_level()), build()):
        with pytest.raises(ValueError, match="revision 'v1' needs a Hub repository"):
            fw.load(source, revision="v1")


def test_a_tag_picks_a_gguf_file(hub, gguf_file):
    names = ["m.Q4_K_M.gguf", "m-q6_k.gguf", "m-Q6_K_L.gguf", "m-BF16.gguf", "m-F16.gguf", "Q8_0/m.gguf"]
    others = dict.fromkeys(
        ["mmproj-F16.gguf", "m-F16-00002-of-00002.gguf", "a-Q5_0.gguf", "b-Q5_0.gguf"], b""
    )
    hub.publish({name: gguf_file(100 + i) for i, name in enumerate(names)} | others)
    hub.publish({names[0]: gguf_file(99)}, "v1")
    for failures in ({}, {"/tree/": 429}, {"": None}):
        hub.failures = failures
        for i, tag in enumerate(["Q4_K_M", "Q6_K", "q6_k_l", "BF16", "F16", "Q8_0"]):
            assert open_checkpoint(f"{REPO}:{tag}").spec.max_positions == 100 + i
        for source in (f"{REPO}:Q4_K_M", f"{REPO}/{names[0]}", f"{REPO}:{names[0]}"):
            assert fw.load(source, device="cpu", revision="v1").max_context == 99
    hub.failures = {}
    with pytest.raises(FileNotFoundError, match=f"no Q4_K file; .*{re.escape(names[0])}"):
        fw.load(f"{REPO}:Q4_K")
    with pytest.raises(ValueError, match=r"several Q5_0 files.*a-Q5_0\.gguf, b-Q5_0\.gguf"):
        fw.load(f"{REPO}:Q5_0")
    with pytest.raises(ValueError, match="to load a GGUF file, name it"):
        fw.load(REPO)
