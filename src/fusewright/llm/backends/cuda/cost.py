"""What a decode step costs, for choosing how many drafts to verify. The numbers are fitted to an H100."""

from fusewright.llm.models.weights import Model
from fusewright.ops.quantized_linear import QuantizedWeight
from fusewright.runtime.layout import next_power_of_2

BYTES_PER_US, LAYER_US = 3e6, 8.0  # a layer's launches add to the time of reading its weights
HOST_US, HOST_ROW_US = 150.0, 10.0  # that the GPU waits for the host, before and after a verifying step
BUCKET_COSTS = {1: 1.0, 2: 1.08, 4: 1.08, 8: 1.11, 16: 1.2, 32: 1.5, 64: 1.6}


def step_us(model: Model) -> float:
    """Of a plain step of one row."""
    return model.nbytes / BYTES_PER_US + LAYER_US * len(model.layers)


def step_cost(model: Model, rows: int, drafts: int) -> float:
    """See `Verifier.step_cost`."""
    bucket = next_power_of_2(rows + drafts)
    cost = BUCKET_COSTS[bucket]
    if model.norm.weight.itemsize == 4:  # no tensor cores, and a quantised weight is read once for each row
        cost += (bucket - 1) * (0.5 if isinstance(model.lm_head.weight, QuantizedWeight) else 0.05)
    return cost + (HOST_US + HOST_ROW_US * rows) / step_us(model) if drafts else cost
