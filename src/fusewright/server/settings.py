"""What a server is told at its start."""

import ipaddress
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fusewright.runtime.checks import Checks

MAX_QUEUE = 1024  # choices that may wait for a place in the batch


@dataclass(frozen=True)
class Settings:
    """A server's options: the name that it serves the model under, who may call it, and its queue's size."""

    model_name: str
    host: str = "127.0.0.1"
    api_key: str | None = field(default_factory=lambda: os.getenv("FUSEWRIGHT_API_KEY") or None, repr=False)
    allowed_origins: Sequence[str] = ()  # of web pages that may call the server, or "*"
    max_queue: int = MAX_QUEUE

    def __post_init__(self) -> None:
        Checks("serve").integer("max_queue", self.max_queue, 0)
        if self.api_key is not None and not (self.api_key and all("!" <= c <= "~" for c in self.api_key)):
            raise ValueError("serve: the API key must be printable ASCII with no spaces, and not empty")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z\d+.-]*://[^/\s]+", origin):
                raise ValueError(
                    f"serve: an origin looks like http://localhost:3000, with no path; got {origin!r}"
                )

    @cached_property
    def is_loopback(self) -> bool:
        """Whether `host` is an address that only this machine can reach."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
