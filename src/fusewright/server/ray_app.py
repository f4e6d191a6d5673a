"""One engine on each GPU, as a Ray Serve application. Ray routes requests, and replaces a failed replica.

serve run fusewright.server.ray_app:build model=Qwen/Qwen3-8B replicas=4
"""

import warnings
from typing import Any, Literal

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, PositiveInt
from ray import serve
from ray._private import ray_constants
from ray.serve._private import replica

from fusewright.server import limits
from fusewright.server.process import load_app
from fusewright.server.settings import MAX_QUEUE, Settings


class Arguments(BaseModel):
    """The flags of `fusewright serve`, less the address, which is Ray's, and the key, which it would log."""

    model_config = ConfigDict(extra="forbid")

    model: str
    replicas: PositiveInt = 1
    served_model_name: str | None = None
    allow_origin: list[str] | str = []
    max_queue: int = MAX_QUEUE
    # The rest go to `load`, if they are given.
    device: Literal["cuda", "cpu"] = "cuda"
    revision: str | None = None
    adapter: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    tokenizer: str | None = None
    max_context: int | None = None
    max_batch: int | None = None
    cache_gib: float | None = None
    prefix_caching: bool | None = None
    speculate: Literal["auto", "lookup", "mtp", "none"] = "auto"
    draft: str | None = None


def build(args: Arguments) -> serve.Application:
    """For `serve run` and KubeRay. The key is `FUSEWRIGHT_API_KEY`, in the application's environment."""
    origins = [args.allow_origin] if isinstance(args.allow_origin, str) else args.allow_origin
    name = args.served_model_name or args.model
    # Ray's proxy may listen anywhere.
    settings = Settings(name, "0.0.0.0", allowed_origins=origins, max_queue=args.max_queue)
    if settings.api_key is None:
        warnings.warn(
            "anyone who can reach Ray's proxy may use the model; set FUSEWRIGHT_API_KEY", stacklevel=1
        )
    others = {"model", "replicas", "served_model_name", "allow_origin", "max_queue"}
    loading = args.model_dump(exclude=others, exclude_none=True)
    if args.speculate == "none":
        loading["speculate"] = None
    return application(args.model, settings, loading, args.replicas)


def application(source: str, settings: Settings, loading: dict[str, Any], replicas: int) -> serve.Application:
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Engine",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": 0, "num_gpus": int(loading["device"] == "cuda")},
        max_ongoing_requests=2**20,  # a replica has its own queue, and answers 429 when that is full
        graceful_shutdown_timeout_s=limits.DRAIN_SECONDS,
        health_check_period_s=1,
        max_constructor_retry_count=1,  # a model that does not load will not load the next time
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(source, settings, loading)


class Replica:
    def __init__(self, source: str, settings: Settings, loading: dict[str, Any]) -> None:
        if not ray_constants.ENABLE_RAY_CLUSTER:
            _keep_grpc_on_loopback()
        self._app = load_app(source, settings, **loading)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def check_health(self) -> None:
        if (failure := self._app.state.service.failure) is not None:
            raise RuntimeError(f"the engine has failed: {failure}")


def _keep_grpc_on_loopback() -> None:
    """Serve opens a replica's gRPC port on every interface, even in a Ray that is kept to one machine."""
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )
