"""The public interface: `load`, `LLM`, `Chat`, `Stream` and `Completion`."""
