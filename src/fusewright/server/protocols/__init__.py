"""One file per protocol: its request body, and the writer of its answers."""
