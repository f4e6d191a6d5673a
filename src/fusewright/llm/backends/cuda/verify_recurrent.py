"""The recurrent layers in a verifying step, where a request has up to 16 new tokens and may keep only some.

A layer leaves its state as it is, and logs what each token would add. Once the drafts have been checked,
`commit` applies the part of every layer's log that is kept. So a rejection has nothing to undo.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.llm.backends.cuda import verify_conv, verify_delta
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.decode_recurrent import CONV_BLOCK, Conv, Delta
from fusewright.llm.backends.cuda.token_table import TokenTable
from fusewright.llm.models.spec import GatedDeltaSpec, RecurrentSpec
from fusewright.llm.models.weights import GatedDelta, ShortConv
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv


class Log(NamedTuple):
    """Offsets in a token's float32 entry for one layer, which begins with the convolution's input."""

    qkv: int  # after the convolution, with q and k normalised
    updates: int  # δ, such that the token adds k δᵀ to the decayed state
    gates: int  # α and β of each value head
    size: int
    token_stride: int


class RecurrentLayers:
    """Those of one spec, which share a log and one `commit`."""

    def __init__(
        self, spec: RecurrentSpec, rows: TokenTable, buffers: Buffers, max_requests: int, use_pdl: bool
    ) -> None:
        self._spec, self._rows, self._buffers, self._max_requests = spec, rows, buffers, max_requests
        runner, self._use_pdl = rows.runner, use_pdl
        self._layers = [i for i, each in runner.model.spec.recurrent_layers.items() if each == spec]
        self._offsets = {index: 4 * runner.allocator.state_offsets[index] for index in self._layers}
        sizes = [spec.conv_channels, 0, 0, 0]
        if isinstance(spec, GatedDeltaSpec):
            sizes[1:] = spec.conv_channels, spec.v_size, 2 * spec.num_v_heads
        *offsets, size = accumulate(cdiv(size, 16) * 16 for size in sizes)
        self._layout = Log._make((*offsets, size, size * len(self._layers)))
        self._log = buffers.get(("log", spec), len(self._layers), size, dtype=torch.float32)

    def short_conv(self, bcx: Tensor, layer: ShortConv, out: Tensor) -> None:
        grid = (cdiv(layer.spec.conv_channels, CONV_BLOCK.value), len(out))
        launch = self._conv_launcher(verify_conv.short_conv_verify_kernel, grid, layer)
        launch(bcx, layer.conv, layer.conv_bias, self._rows.table, self._log_of(layer), out)

    def gated_delta(
        self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta, out: Tensor
    ) -> None:
        """Three launches of one-warp programs, which are bound by latency."""
        spec, config, table, log = layer.spec, Delta.of(layer), self._rows.table, self._log_of(layer)
        grid = (2 * spec.num_k_heads + spec.num_v_heads, len(out))
        convolve = self._conv_launcher(verify_conv.delta_conv_kernel, grid, layer, C=config)
        convolve(qkv, b, a, layer.conv, layer.a_log, layer.dt_bias, table, log)
        scan = self._launcher(
            verify_delta.delta_verify_kernel,
            (cdiv(spec.v_head_dim, verify_delta.COLUMNS.value), spec.num_v_heads, self._max_requests),
            row_stride=self._rows.stride,
            num_rows=len(out),
            layer_bytes=self._offsets[layer.cache_index],
            LOG=self._layout,
            C=config,
        )
        scan(table, log, unnormed := self._buffers.get("delta_out", spec.v_size, dtype=torch.float32))
        norm = self._launcher(verify_delta.delta_norm_kernel, (len(out) * spec.num_v_heads,), C=config)
        norm(unnormed, z, layer.out_norm.weight, out)

    def commit(self) -> None:
        """After `TokenTable.accept`."""
        spec, runner = self._spec, self._rows.runner
        tensors = (
            self._rows.table,
            self._log,
            runner.upload(torch.tensor([*self._offsets.values()], device="cpu")),
        )
        common = {"row_stride": self._rows.stride, "num_rows": self._buffers.rows, "LOG": self._layout}
        grid = (len(self._layers), self._max_requests)
        blocks = cdiv(spec.conv_channels, verify_conv.COMMIT_BLOCK.value)
        self._launcher(verify_conv.commit_conv_kernel, (blocks, *grid), **self._conv(), **common)(*tensors)
        if isinstance(layer := runner.model.layers[self._layers[0]].mixer, GatedDelta):
            blocks = layer.spec.num_v_heads * cdiv(layer.spec.k_head_dim, verify_delta.COMMIT_ROWS.value)
            self._launcher(verify_delta.commit_delta_kernel, (blocks, *grid), C=Delta.of(layer), **common)(
                *tensors
            )

    def _log_of(self, layer: GatedDelta | ShortConv) -> Tensor:
        return self._log[:, self._layers.index(layer.cache_index)]

    def _conv(self) -> dict[str, Any]:
        spec = self._spec
        return {"RING": spec.matrix_elements, "CONV": Conv(spec.conv_channels, spec.conv_width)}

    def _conv_launcher(
        self, kernel: Any, grid: tuple[int, ...], layer: GatedDelta | ShortConv, **more: Any
    ) -> Launch:
        where = {"row_stride": self._rows.stride, "layer_bytes": self._offsets[layer.cache_index]}
        return self._launcher(kernel, grid, LOG=self._layout, **where, **self._conv(), **more)

    def _launcher(self, kernel: Any, grid: tuple[int, ...], **more: Any) -> Launch:
        options = {"USE_PDL": self._use_pdl, "launch_pdl": self._use_pdl, "num_warps": 1}
        return Launch(kernel, grid, self._log.device, **options, **more)
