"""The `serve` command."""

import argparse
import importlib.util
import sys
from typing import Any

from fusewright.cli.errors import report
from fusewright.cli.parser import loading_options


def serve(args: argparse.Namespace) -> int:
    _require_extra("serve", "fastapi", "uvicorn", "prometheus_client")
    if args.replicas is not None:
        _require_extra("ray", "ray")
    from fusewright.server import Settings, cluster, process

    given = _given(api_key=args.api_key, max_queue=args.max_queue)
    settings = Settings(
        args.served_model_name or args.model, args.host, allowed_origins=args.allow_origin, **given
    )
    loading = loading_options(args) | _given(max_batch=args.max_batch)
    if args.no_prefix_caching:
        loading["prefix_caching"] = False

    with process.bind(args.host, args.port) as listener:
        address, port = listener.getsockname()[:2]
        if not settings.is_loopback and settings.api_key is None:
            report(f"anyone who can reach {address} may use this server; set --api-key", "warning")

        def announce() -> None:
            host = f"[{address}]" if ":" in address else address
            print(f"Serving {settings.model_name} at http://{host}:{port}", file=sys.stderr, flush=True)

        print(f"Loading {args.model}", file=sys.stderr)
        if args.replicas is not None:
            listener.close()  # Ray's proxy binds the port itself
            cluster.run_replicas(args.model, settings, loading, args.replicas, (address, port), announce)
            return 0
        server = process.Server(process.load_app(args.model, settings, **loading), announce)
        server.run_until_stopped(listener)
    if server.service.failure is not None:
        report(f"the engine has failed: {server.service.failure}")
        return 1
    return 0


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ValueError(f"{missing[0]} is not installed; run `pip install 'fusewright[{extra}]'`")
