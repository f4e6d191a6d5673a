"""Real servers on loopback, over a tiny model that a test can script, pace or break."""

import contextlib
import copy
import http.client
import json
import re
import subprocess
import sys
import threading
import time

import anthropic
import openai
from models import END, SMALLEST, build, byte_tokenizer
from support import child_environment

import fusewright as fw
from fusewright.llm.engine.runner import StepOutput
from fusewright.server import Settings, create_app, process

NAME = "org/tiny"
HI = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    f"/v1/{p}" for p in "chat/completions completions responses messages".split()
)
BODIES = {
    CHAT: {"messages": HI, "max_tokens": 4},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 4},
    RESPONSES: {"input": "Hi", "max_output_tokens": 4},
    MESSAGES: {"messages": HI, "max_tokens": 4},
}
TEMPLATE = (
    "<s>{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    "{% if tools and enable_thinking is false %}<think></think>{% endif %}"
)


def tokenizer():
    made = copy.deepcopy(byte_tokenizer())
    made.chat_template = TEMPLATE
    return made


def save_model(folder):
    build({**SMALLEST, "eos_token_id": END}).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.005)
    return result


class Endpoint:
    def __init__(self, port, key="none"):
        self.port, self.url, self.key = port, f"http://127.0.0.1:{port}", key

    @property
    def openai(self):
        client = openai.DefaultHttpxClient(trust_env=False, verify=False)  # loading certificates takes long
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, http_client=client)

    @property
    def anthropic(self):
        client = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        return anthropic.Anthropic(base_url=self.url, api_key=self.key, max_retries=0, http_client=client)

    def send(self, path, body=None, headers=(), method=None):
        """Returns the connection, with its response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps({"model": NAME, **body}).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json", **dict(headers)}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, *arguments, **options):
        """The status, and the body: parsed, if it is JSON."""
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.getheader("Content-Type", "") else text

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.call("/metrics")[1], re.M)
        return float(found[1]) if found else 0


class Served(Endpoint):
    """In this process. `before_step` runs on the engine's thread, with the decode batch."""

    def __init__(self, loading=(), **settings):
        loading = {"continuous_batching": True, "prefix_caching": True, **dict(loading)}
        size = len(loading.setdefault("tokenizer", tokenizer()))
        model = build({**SMALLEST, "eos_token_id": END, "vocab_size": size})
        self.llm = fw.load(model, device="cpu", **loading)
        self.loop = self.llm._frontend.engine().loop
        self._decode, self.loop.runner.decode = self.loop.runner.decode, self._step
        self.reset()
        self._listener, ready = process.bind("127.0.0.1", 0), threading.Event()
        super().__init__(self._listener.getsockname()[1], settings.setdefault("api_key", None) or "none")
        self.server = process.Server(create_app(self.llm, Settings(NAME, **settings)), ready.set)
        self.thread = threading.Thread(target=self.server.run, args=([self._listener],), daemon=True)
        self.thread.start()
        assert ready.wait(60)

    def reset(self):
        self._script, self.before_step, self.last_request = None, lambda items: None, None

    def say(self, text):
        """Every answer from now on, and then the end token."""
        self._script = [*self.llm.tokenizer.encode(text, add_special_tokens=False), END]

    @property
    def prompt(self):
        return self.llm.tokenizer.decode(self.last_request.tokens[: self.last_request.prompt_length])

    def _step(self, items, build_masks):
        self.last_request = items[-1].request
        self.before_step(items)
        if self._script is None:
            return self._decode(items, build_masks)
        return lambda: StepOutput([self._script[len(item.request.output_tokens)] for item in items])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.should_exit = True
        self.thread.join(60)
        self._listener.close()


@contextlib.contextmanager
def command(log, *arguments, entry=("-m", "fusewright"), **env):
    """`fusewright serve` in a process of its own. Yields that, and its endpoint."""
    env = child_environment(OMP_NUM_THREADS="1", **env)
    flags = ["--device", "cpu", "--port", "0", "--served-model-name", NAME]
    with log.open("w") as file:
        child = subprocess.Popen(
            [sys.executable, *entry, "serve", *arguments, *flags], env=env, stdout=file, stderr=file
        )
    try:
        until(lambda: "Serving" in log.read_text() or child.poll() is not None, 300)
        ready = re.search(r"Serving .* at http://127.0.0.1:(\d+)", log.read_text())
        assert ready, log.read_text()
        yield child, Endpoint(int(ready[1]), env.get("FUSEWRIGHT_API_KEY", "none"))
    finally:
        child.terminate()
        child.wait(120)
