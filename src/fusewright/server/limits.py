"""What one request may ask for. The library bounds schemas and tools. docs/reference/server.md has all."""

MAX_BODY_BYTES = 8 * 2**20
MAX_DEPTH = 64  # of arrays and objects
MAX_VALUES = 2**19  # in a body, at any depth
MAX_ITEMS = 2**14  # in a list of messages, of their parts, or of token ids to bias or stop at
MAX_N = 16
MAX_CHOICES = 256  # prompts times n
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 32, 256  # the engine's thread looks for them after every token

STALL_SECONDS = 20.0  # that a client may send nothing of its body, or leave its socket full
DRAIN_SECONDS = 60  # that open requests get after SIGTERM
