"""Checks every kernel against float64 on this machine."""

from fusewright.bench.check import training, variants
from fusewright.bench.check.generator import check_decode, check_speculation
from fusewright.bench.check.ops import CheckResult, check_op, poisoned_outputs

__all__ = ["EXTRA_CHECKS", "CheckResult", "check_decode", "check_op", "poisoned_outputs"]

# Checks of kernels that no spec's cases reach, keyed by their command-line NAME.
EXTRA_CHECKS = {
    "attention": variants.check_varlen,
    "ffn": variants.check_many_tokens,
    "linear_gelu": variants.check_after_cublas,
    "linear_cross_entropy": training.check_token_statistics,
    "mhc_pre": variants.check_single_pass,
    "patch": training.check_patch,
    "quantized_linear": variants.check_reordering,
    "adamw": training.check_adamw,
    "speculation": check_speculation,
}
