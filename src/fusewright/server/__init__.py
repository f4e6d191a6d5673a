"""An OpenAI- and Anthropic-compatible HTTP server over one `LLM`."""

from fusewright.server.app import create_app
from fusewright.server.settings import Settings

__all__ = ["Settings", "create_app"]
