"""Text generation from Hugging Face checkpoints and GGUF files."""

import sys

from fusewright.llm.api import config, outputs
from fusewright.llm.api.async_stream import AsyncStream
from fusewright.llm.api.chat import Chat
from fusewright.llm.api.llm import LLM
from fusewright.llm.api.loading import load
from fusewright.llm.api.outputs import Completion, Delta, Stream
from fusewright.llm.api.scores import Scores
from fusewright.llm.text.message import MessagePart
from fusewright.llm.text.prompts import PromptTooLongError

__all__ = [
    "LLM",
    "AsyncStream",
    "Chat",
    "Completion",
    "Delta",
    "MessagePart",
    "PromptTooLongError",
    "Scores",
    "Stream",
    "load",
]

# Version 0.1.0 pickled a `Completion` and an `llm.config` under these module names.
sys.modules.update(
    {f"{__name__}.streams": outputs, f"{__name__}.config": config, f"{__name__}.rotary": config}
)
