"""The runtime under every op: backend selection, argument checks, dispatch and the launcher."""
