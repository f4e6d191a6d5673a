"""The verifying step: a decode step in which a request may have several rows, its token and its drafts."""

from torch import Tensor

from fusewright.llm.backends.cuda import row_table, verify_attention
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.decode import AttentionKernel, DecodeSteps
from fusewright.llm.backends.cuda.token_table import TokenTable
from fusewright.llm.backends.cuda.verify_recurrent import RecurrentLayers
from fusewright.llm.models.spec import AttentionSpec
from fusewright.llm.models.weights import GatedDelta, ShortConv
from fusewright.runtime.layout import cdiv


class VerifySteps(DecodeSteps):
    rows: TokenTable

    def __init__(self, rows: TokenTable, buffers: Buffers, has_long_row: bool, is_one_request: bool) -> None:
        super().__init__(rows, buffers, has_long_row)
        self._is_one_request, max_requests = is_one_request, 1 if is_one_request else buffers.rows
        self._recurrent = {
            spec: RecurrentLayers(spec, rows, buffers, max_requests, self.use_pdl)
            for spec in self.runner.model.spec.recurrent_layers.values()
        }

    def embed(self) -> Tensor:
        self.rows.expand(self.buffers.rows)
        return super().embed()

    def sample(self, logits: Tensor, ring: Tensor) -> None:
        super().sample(logits, ring)
        self.rows.accept(self.buffers.rows, self.use_pdl)
        for layers in self._recurrent.values():
            layers.commit()

    def gated_delta(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta) -> Tensor:
        out = self.buffers.get("mixed", layer.spec.v_size)
        self._recurrent[layer.spec].gated_delta(qkv, z, b, a, layer, out)
        return out

    def short_conv(self, bcx: Tensor, layer: ShortConv) -> Tensor:
        out = self.buffers.get("mixed", layer.spec.conv_channels)
        self._recurrent[layer.spec].short_conv(bcx, layer, out)
        return out

    def _choose_attention(self, spec: AttentionSpec) -> AttentionKernel:
        """Its splits depend on each request's first position."""
        rows = self.buffers.rows
        num_tiles = cdiv(rows, verify_attention.tokens_per_tile(spec)) if self._is_one_request else rows
        positions = self.rows.table[:, row_table.START.value :]
        return AttentionKernel(
            verify_attention.verify_attention_kernel, num_tiles, positions, {"num_rows": rows}
        )
