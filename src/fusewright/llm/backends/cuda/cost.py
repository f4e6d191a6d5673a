"""What a decode step costs, for choosing how many drafts to verify. The numbers are fitted to an H100."""

from fusewright.llm.models.weights import Model
from fusewright.ops.quantized_linear import QuantizedWeight
from fusewright.runtime.layout import next_power_of_2

BYTES_PER_US, LAYER_US = 3e6, 8.0  # a layer's launches add to the time of reading its weights
HOST_US, HOST_ROW_US = 150.0, 10.0  # that the GPU waits for the host, before and after a verifying step
GROUPING_US = 8.0  # that a layer of experts takes longer in the launches for a batch
BUCKET_COSTS = {1: 1.0, 2: 1.06, 4: 1.06, 8: 1.08, 16: 1.16, 32: 1.5, 64: 1.6}
QUANTIZED_COSTS = {1: 1.0, 2: 1.35, 4: 1.35, 8: 1.4, 16: 1.7, 32: 2.8, 64: 3.0}  # measured at 8 and 64


def step_us(model: Model) -> float:
    """Of a plain step of one row."""
    return model.active_bytes(1) / BYTES_PER_US + LAYER_US * len(model.layers)


def step_cost(model: Model, rows: int, drafts: int) -> float:
    """See `Verifier.step_cost`."""
    bucket = next_power_of_2(rows + drafts)
    is_quantized = isinstance(model.layers[0].mixer.out.weight, QuantizedWeight)
    if model.norm.weight.itemsize == 4:  # no tensor cores, and a quantised weight is read once for each row
        cost = BUCKET_COSTS[bucket] + (bucket - 1) * (0.5 if is_quantized else 0.05)
    else:
        cost = (QUANTIZED_COSTS if is_quantized else BUCKET_COSTS)[bucket]
    if bucket > 1:
        more_experts = model.active_bytes(rows + drafts) - model.active_bytes(1)
        cost += (more_experts / BYTES_PER_US + GROUPING_US * len(model.spec.moe_layers)) / step_us(model)
    return cost + (HOST_US + HOST_ROW_US * rows) / step_us(model) if drafts else cost
