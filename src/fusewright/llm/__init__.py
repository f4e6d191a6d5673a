"""Text generation from Hugging Face checkpoints."""

from fusewright.llm.generator import LLM, Chat
from fusewright.llm.loading import load
from fusewright.llm.streams import Completion, Stream

__all__ = ["LLM", "Chat", "Completion", "Stream", "load"]
