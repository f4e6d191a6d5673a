import copy
import io

import pytest
import torch
from support import DEVICE, kernels

import fusewright as fw

SHAPES = [(3, 5), (), (0, 4), (16_384 + 9,), (2, 3, 4, 5)]
LAUNCHES = [f"adamw_{name}_kernel" for name in ("grad_sumsq", "clip_coef", "update", "increment_step")]


def parameters(dtype=torch.float32, shapes=SHAPES):
    torch.manual_seed(0)
    return [torch.randn(shape, device=DEVICE).to(dtype).requires_grad_() for shape in shapes]


def set_grads(params, seed, scale=1.0):
    torch.manual_seed(seed)
    for param in params:
        param.grad = (scale * torch.randn(param.shape, device=DEVICE)).to(param.dtype)


def run(optimizer, params, seeds):
    for seed in seeds:
        set_grads(params, seed)
        optimizer.step()


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def assert_bitwise_equal(*values):
    torch.testing.assert_close(*values, rtol=0, atol=0)


@pytest.mark.parametrize("max_norm", [None, 0.5, 1e4])
def test_matches_clip_grad_norm_followed_by_pytorch_adamw(max_norm, path):
    def grouped(params):
        return [
            {"params": params[:3]},
            {"params": params[3:], "lr": 0.05, "betas": (0.0, 0.9), "weight_decay": 0.3},
        ]

    params, exact = parameters(), parameters(torch.float64)
    ours, theirs = fw.optim.AdamW(grouped(params), max_grad_norm=max_norm), torch.optim.AdamW(grouped(exact))
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7) for optimizer in (ours, theirs)]
    for step in range(4):
        for group in (params, exact):
            set_grads(group, step)
            if step == 1:
                group[0].grad = None
        grads = [copy.deepcopy(p.grad) for p in params]
        norm = torch.nn.utils.clip_grad_norm_(exact, max_norm or torch.inf)
        for stepper in (ours, theirs, *schedules):
            stepper.step()
        assert_bitwise_equal([p.grad for p in params], grads)
        assert ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
    close = {"rtol": 2e-6, "atol": 2e-7, "check_dtype": False, "check_device": False}
    torch.testing.assert_close(
        (params, ours.state_dict()["state"]), (exact, theirs.state_dict()["state"]), **close
    )


@pytest.mark.kernels
def test_a_step_is_four_launches_and_bumps_version_counters():
    params = parameters(shapes=[(7,)] * 200)
    stale, optimizer = params[0].square().sum(), fw.optim.AdamW(params, max_grad_norm=1.0)
    with kernels() as names:
        run(optimizer, params, [0])
    assert names == LAUNCHES and all(optimizer.state[p]["step"] == 1 for p in params)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.kernels
@pytest.mark.parametrize("state_dtype", [None, torch.float32, torch.bfloat16], ids=str)
def test_mixed_dtypes_and_noncontiguous_layouts_match_the_reference(state_dtype):
    def noncontiguous():
        a, b, c, d = (p.detach() for p in parameters(shapes=[(6, 8), (40_001,), (20_000,), (2, 3, 4, 5)]))
        views = a[:, ::2], b[1:], c.bfloat16(), d.contiguous(memory_format=torch.channels_last), a.T.half()
        return [view.requires_grad_() for view in views]

    results = []
    for context in (kernels(*LAUNCHES), fw.backend("reference")):
        with context:
            run(
                fw.optim.AdamW(params := noncontiguous(), 0.1, max_grad_norm=50, state_dtype=state_dtype),
                params,
                range(2),
            )
        results.append(params)
    for ours, plain in zip(*results, strict=True):  # a stochastic rounding may rarely go the other way
        assert ((ours - plain).abs() > 2e-3).float().mean() < 0.01


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_norm_that_is_not_finite_changes_nothing_and_is_counted(bad, path):
    optimizer = fw.optim.AdamW(params := [*parameters(), *parameters(torch.bfloat16, [(9,)])])
    run(optimizer, params, [0])
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    params[3].grad[-1] = bad
    optimizer.step()
    assert_bitwise_equal((params, optimizer.state_dict()["state"]), before)
    assert optimizer.skipped_steps == 1 and not optimizer.grad_norm.isfinite()
    run(optimizer, params, [1])
    assert optimizer.skipped_steps == 1 and optimizer.state[params[0]]["step"] == 2


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(unscale_first, path):
    params, plain, scaler = parameters(), parameters(), torch.amp.GradScaler(DEVICE.type, 1024.0)
    optimizer = fw.optim.AdamW(params, eps=1.0, max_grad_norm=200.0)
    for seed, factor in ((0, 1), (1, torch.inf), (2, 1)):
        set_grads(params, seed, factor * scaler.scale(torch.ones((), device=DEVICE)))
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    run(unscaled := fw.optim.AdamW(plain, eps=1.0, max_grad_norm=200.0), plain, [0, 2])
    torch.testing.assert_close(
        (params, optimizer.grad_norm), (plain, unscaled.grad_norm), rtol=1e-6, atol=1e-7
    )
    assert (optimizer.skipped_steps, scaler.get_scale()) == (1, 512)


def test_bfloat16_loses_neither_small_updates_nor_the_decay_of_its_moments(path):
    param = torch.ones(16_000, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    optimizer, param.grad = fw.optim.AdamW([param], 1e-4, weight_decay=0), torch.ones_like(param)
    for _ in range(10):
        optimizer.step()
    assert 1 - param.double().mean().item() == pytest.approx(1e-3, rel=0.06)
    second = optimizer.state[param]["exp_avg_sq"].fill_(1)
    param.grad.zero_()
    for _ in range(5):
        optimizer.step()
    assert 1 - second.double().mean().item() == pytest.approx(1 - 0.999**5, rel=0.06)


@pytest.mark.parametrize("state_dtype", [None, torch.float32], ids=str)
def test_a_resumed_run_equals_an_uninterrupted_one(state_dtype, path):
    whole, params = parameters(torch.bfloat16), parameters(torch.bfloat16)
    run(unbroken := fw.optim.AdamW(whole, state_dtype=state_dtype), whole, range(4))
    run(first := fw.optim.AdamW(params, state_dtype=state_dtype), params, range(2))
    params[0].grad[0] = torch.nan
    first.step()
    second = fw.optim.AdamW(params, lr=7.0)
    second.load_state_dict(reloaded(first.state_dict()))
    run(second, params, range(2, 4))
    assert_bitwise_equal((params, second.state_dict()["state"]), (whole, unbroken.state_dict()["state"]))
    assert second.skipped_steps == copy.deepcopy(second).skipped_steps == 1


@pytest.mark.parametrize("order", [1, -1])
def test_state_goes_to_and_from_pytorch(order, path):
    whole, params, (start, end) = parameters(), parameters(), [fw.optim.AdamW, torch.optim.AdamW][::order]
    run(torch.optim.AdamW(whole, 0.1), whole, range(4))
    run(first := start(params, 0.1), params, range(2))
    (second := end(params)).load_state_dict(reloaded(first.state_dict()))
    run(second, params, range(2, 4))
    torch.testing.assert_close(params, whole)


def test_a_mismatched_state_dict_is_rejected_and_the_state_is_kept():
    run(optimizer := fw.optim.AdamW(params := parameters()), params, [0])
    before, others = copy.deepcopy(optimizer.state_dict()), parameters(shapes=SHAPES[::-1])
    for theirs, message in (
        (torch.optim.AdamW(others), r"exp_avg of parameter 0 must have shape \[3, 5\]"),
        (torch.optim.AdamW(others, amsgrad=True), "amsgrad must be off"),
        (torch.optim.SGD(others, momentum=0.9), "the state of parameter 0 must have step"),
    ):
        run(theirs, others, [0])
        with pytest.raises(ValueError, match=f"AdamW: {message}"):
            optimizer.load_state_dict(theirs.state_dict())
    assert_bitwise_equal(optimizer.state_dict()["state"], before["state"])


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("state", {"step": None}, "step of parameter 4 must"),
        ("state", {"step": torch.ones(2)}, "step of parameter 4 must"),
        ("state", {"step": -1.0}, "step of parameter 4 must"),
        ("state", {"exp_avg_sq": [0.0]}, "exp_avg_sq of parameter 4 must be a tensor"),
        ("state", {"exp_avg": torch.empty(SHAPES[4], device="meta")}, "meta tensor"),
        ("group", {"params": [0, 1]}, "doesn't match the size"),
        ("top", {"skipped_steps": None}, "skipped_steps must"),
        ("top", {}, "a hook of the user's"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(part, damage, message):
    def refuse(_):
        raise ValueError("a hook of the user's")

    run(optimizer := fw.optim.AdamW(params := parameters()), params, [0])
    loaded = copy.deepcopy(optimizer.state_dict()) | {"skipped_steps": 7}
    run(optimizer, params, [1])
    before, group = copy.deepcopy(optimizer.state_dict()), loaded["param_groups"][0]
    group["lr"] = 0.1
    {"state": loaded["state"][4], "group": group, "top": loaded}[part].update(damage)
    optimizer.register_load_state_dict_post_hook(refuse)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        optimizer.load_state_dict(loaded)
    after = optimizer.state_dict()
    assert after.pop("param_groups") == before.pop("param_groups")
    assert_bitwise_equal(after, before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1),
        ("betas", (0.9, 1)),
        ("betas", 0.9),
        ("eps", None),
        ("max_grad_norm", 0),
        ("state_dtype", torch.int8),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"AdamW: (each of )?{name} must"):
        fw.optim.AdamW(parameters(), **{name: value})


def test_a_closure_and_a_sparse_gradient():
    table = torch.nn.Embedding(4, 2, sparse=True)
    optimizer = fw.optim.AdamW(table.parameters())
    assert optimizer.step(lambda: 3) == 3 and optimizer.grad_norm is None
    with pytest.raises(TypeError, match="AdamW: each gradient must be dense"):
        optimizer.step(lambda: table(torch.tensor([1])).sum().backward())


@pytest.mark.gpu
def test_a_step_never_syncs_and_graph_replays_follow_a_tensor_lr():
    params, plain, graph = parameters(), parameters(), torch.cuda.CUDAGraph()
    lr = torch.tensor(0.1, device=DEVICE)
    captured, called = fw.optim.AdamW(params, lr), fw.optim.AdamW(plain, 0.1)
    run(captured, params, [0])
    run(called, plain, [0])
    with kernels(*LAUNCHES), torch.cuda.graph(graph):
        captured.step()
    for rate in (0.5, 0.25):
        lr.fill_(rate)
        graph.replay()
        called.param_groups[0]["lr"] = rate
        torch.cuda.set_sync_debug_mode("error")
        try:
            called.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_bitwise_equal(params, plain)
