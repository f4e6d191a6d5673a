"""AdamW with gradient-norm clipping fused into its step."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusewright.optim.entry import ParamEntry
from fusewright.optim.step import clip_and_step
from fusewright.runtime import compat
from fusewright.runtime.checks import FLOAT_DTYPES, Checks

_checks = Checks("AdamW")


class AdamW(torch.optim.Optimizer):
    """A fused `torch.optim.AdamW`, which first clips the gradients' norm to `max_grad_norm`, if given.

    The norm is global over all groups, and `.grad` is not modified. A step whose norm is not finite is
    skipped. Moments have their parameter's dtype unless `state_dtype` is set, here or per group. bfloat16
    parameters and moments are rounded stochastically, so that small updates accumulate.

    Attributes:
        grad_norm: the last step's norm before clipping, as a tensor; None before the first step.
    """

    _step_supports_amp_scaling = True  # `GradScaler` then sets `grad_scale` and `found_inf`, with no sync

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        if max_grad_norm is not None and max_grad_norm != torch.inf:
            _checks.number("max_grad_norm", max_grad_norm, 1e-30)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self._skipped = torch.zeros((), dtype=torch.int64, device="cpu")  # moves to the parameters' device
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**options, "state_dtype": state_dtype})

    @property
    def skipped_steps(self) -> int:
        """The number of steps skipped for a non-finite norm. Reading it synchronises with the GPU."""
        return int(self._skipped)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Check a group's options, and add it."""
        if isinstance(param_group, dict):
            _check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Calls `closure` first, and returns its loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @compat.disable_dynamo
    @torch.no_grad()
    def _step(self) -> None:
        if entries := list(self._entries()):
            self._skipped = self._skipped.to(entries[0].param.device)
            grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            max_norm = self.max_grad_norm or torch.inf
            self.grad_norm = clip_and_step(entries, max_norm, grad_scale, found_inf, self._skipped)

    def _entries(self) -> Iterator[ParamEntry]:
        for index, (group, param) in enumerate(self._params_with_groups()):
            if (grad := param.grad) is None:
                continue
            if grad.layout != torch.strided:
                _checks.fail("each gradient", "be dense", grad.layout, TypeError)
            if not (state := self.state[param]):
                _checks.float_tensor("each parameter", param[None])
                dtype = group["state_dtype"] or param.dtype
                state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
                state["exp_avg"], state["exp_avg_sq"] = (
                    torch.zeros_like(param, dtype=dtype) for _ in range(2)
                )
            yield ParamEntry(param, grad, state["exp_avg"], state["exp_avg_sq"], state["step"], index, group)

    def _params_with_groups(self) -> list[tuple[dict[str, Any], Tensor]]:
        return [(group, param) for group in self.param_groups for param in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """Return the state in `torch.optim.AdamW`'s form, with `skipped_steps` added."""
        return {**super().state_dict(), "skipped_steps": self.skipped_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of this class or of `torch.optim.AdamW`. If it raises, nothing is changed."""
        states: dict[Tensor, dict[str, Any]] = {}
        skipped = _scalar(state_dict.get("skipped_steps", 0))
        _checks.integer("skipped_steps", skipped, 0, 2**63 - 1)

        def pre_hook(_: Any, loaded: dict[str, Any]) -> dict[str, Any]:
            """Withholds the moments from the base class, which would cast them to the parameters' dtype."""
            groups = [{**self.defaults, **group} for group in loaded["param_groups"]]
            for group, own in zip(groups, self.param_groups, strict=False):
                _check_group(group)
                group["state_dtype"] = own["state_dtype"] or group["state_dtype"]
                for key, param in zip(group["params"], own["params"], strict=False):
                    if state := loaded["state"].get(key):
                        states[param] = _loaded_state(key, state, param, group["state_dtype"] or param.dtype)
            return {**loaded, "state": {}, "param_groups": groups}

        before = self.state, self.param_groups  # the base class replaces both, and changes neither
        try:
            with (
                self.register_load_state_dict_pre_hook(pre_hook),
                self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
            ):
                super().load_state_dict(state_dict)
        except BaseException:
            self.state, self.param_groups = before
            raise
        self._skipped.fill_(skipped)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("max_grad_norm", "grad_norm", "_skipped")}
        return {**super().__getstate__(), **own}


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _check_group(group: dict[str, Any]) -> None:
    lr, betas = group["lr"], group["betas"]
    if not isinstance(lr, Tensor) or lr.numel() != 1:
        _checks.number("lr", lr, 0)
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        _checks.fail("betas", "be two numbers", repr(betas), TypeError)
    for beta in betas:
        _checks.number("each of betas", _scalar(beta), 0, 1)
        if beta == 1:
            _checks.fail("each of betas", "be below 1", beta)
    _checks.number("eps", group["eps"], 0)
    _checks.number("weight_decay", group["weight_decay"], 0)
    if group["state_dtype"] not in (None, *FLOAT_DTYPES):
        _checks.fail(
            "state_dtype", "be None or a floating-point dtype", repr(group["state_dtype"]), TypeError
        )
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            _checks.fail(name, "be off, as it is not supported", group[name])


@torch.no_grad()
def _loaded_state(key: Any, state: dict[str, Any], param: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """A checked copy of the state, with the device and layout of `param`."""
    if missing := [name for name in ("step", "exp_avg", "exp_avg_sq") if name not in state]:
        _checks.fail(f"the state of parameter {key}", f"have {missing[0]}", ", ".join(state))
    _checks.number(f"step of parameter {key}", step := _scalar(state["step"]), 0)
    copy = {"step": torch.tensor(step, dtype=torch.float32, device=param.device)}
    for name in ("exp_avg", "exp_avg_sq"):
        label, moment = f"{name} of parameter {key}", state[name]
        if not isinstance(moment, Tensor):
            _checks.fail(label, "be a tensor", type(moment).__name__, TypeError)
        if moment.shape != param.shape:
            _checks.fail(label, f"have shape {list(param.shape)}", list(moment.shape))
        copy[name] = torch.empty_like(param, dtype=dtype).copy_(moment)
    return copy
