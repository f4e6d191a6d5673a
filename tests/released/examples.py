"""Small instances of the public classes, built through the public interface alone."""

import functools

import torch

import fusewright as fw

# Each module, and the arguments of its forward. Options are off their defaults, so that losing one shows.
MODULES = {
    "CrossEntropyLoss": (
        lambda: fw.nn.CrossEntropyLoss(ignore_index=2, reduction="none", label_smoothing=0.1),
        lambda: (torch.randn(5, 7), torch.arange(5)),
    ),
    "FourierFeatures": (lambda: fw.nn.FourierFeatures(2, 4, 0.5), lambda: (torch.randn(5, 2),)),
    "FourierMLP": (
        lambda: fw.nn.FourierMLP(2, 3, frequencies=4, width=6, depth=3, activation="sin", learnable=True),
        lambda: (torch.randn(5, 2),),
    ),
    "FusedFFN": (
        lambda: fw.nn.FusedFFN(8, 12, 0.25, activation="silu", residual=False).eval(),
        lambda: (torch.randn(5, 8),),
    ),
    "HyperConnection": (
        lambda: fw.nn.HyperConnection(torch.nn.Linear(8, 8), 8, 3, iters=2, eps=1e-2, norm_eps=0.1),
        lambda: (torch.randn(5, 3, 8),),
    ),
    "LinearCrossEntropyLoss": (
        lambda: fw.nn.LinearCrossEntropyLoss(
            8, 7, bias=True, reduction="sum", ignore_index=2, label_smoothing=0.1, softcap=2.0
        ),
        lambda: (torch.randn(5, 8), torch.arange(5)),
    ),
    "RMSNorm": (lambda: fw.nn.RMSNorm(8, eps=0.1), lambda: (torch.randn(5, 8),)),
    "StreamMix": (
        lambda: fw.nn.StreamMix(3, iters=2, eps=1e-2),
        lambda: (torch.randn(5, 3, 8), torch.randn(5, 3, 8)),
    ),
}

# No two sizes are equal, and no two flags of `llm.config` agree in all three, so a mix-up shows.
SIZES = {
    "vocab_size": 50,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
MODEL_CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
    },
    "qwen3": {"head_dim": 4, "attention_bias": True},
}


def module(name):
    build, _ = MODULES[name]
    return build()


def outputs(module, inputs):
    results = {"forward": module(*inputs)}
    if isinstance(module, fw.nn.FourierMLP):
        derivatives = module.derivatives(*inputs)
        results |= {name: getattr(derivatives, name) for name in ("u", "du", "d2u")}
    return {name: result.detach() for name, result in results.items()}


def adamw(params):
    """For three parameters: float32, bfloat16, and bfloat16 with float32 moments."""
    first, second, third = params
    groups = [{"params": [first, second]}, {"params": [third], "lr": 0.03, "state_dtype": torch.float32}]
    return fw.optim.AdamW(groups, 0.1, (0.8, 0.9), 1e-3, 0.2, max_grad_norm=2.0)


def parameters_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step(optimizer, grads):
    for param, grad in zip(parameters_of(optimizer), grads, strict=True):
        param.grad = grad
    optimizer.step()
    optimizer.zero_grad()


def transformers_model(family):
    import transformers

    config = transformers.AutoConfig.for_model(family, **{**SIZES, **MODEL_CONFIGS[family]})
    return transformers.AutoModelForCausalLM.from_config(config)


@functools.cache
def llm(family="llama"):
    import tokenizers
    import transformers

    vocab = {str(i): i for i in range(SIZES["vocab_size"])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="0")),
        chat_template="{{ messages[-1].content }}",
    )
    return fw.load(transformers_model(family), device="cpu", tokenizer=tokenizer)


def instances():
    """One of each public class that needs no WebGPU adapter, by the name of the class."""
    comparison = fw.testing.compare(fw.swiglu, torch.randn(2, 4), torch.randn(2, 4))
    with llm().stream([3], max_new_tokens=1) as stream:
        list(stream)
    return {
        "fw.Chat": llm().chat(),
        "fw.Completion": stream.completion,
        "fw.LLM": llm(),
        "fw.PatchReport": fw.patch(transformers_model("llama")),
        "fw.QuantizedWeight": fw.quantize(torch.randn(2, 64), "int8"),
        "fw.Stream": stream,
        "fw.nn.Derivatives": module("FourierMLP").derivatives(torch.randn(1, 2)),
        **{f"fw.nn.{name}": module(name) for name in MODULES},
        "fw.optim.AdamW": adamw([torch.zeros(1, requires_grad=True) for _ in range(3)]),
        "fw.testing.Comparison": comparison,
        "fw.testing.Difference": comparison.worst,
    }


def webgpu_instances(engine):
    tensor = engine.zeros((2, 2))
    with engine.record() as plan:
        pass
    return {
        "fw.webgpu.Adapter": engine.adapter,
        "fw.webgpu.ComputeEngine": engine,
        "fw.webgpu.Plan": plan,
        "fw.webgpu.Tensor": tensor,
    }
