"""Dequantising uint8 to float32."""

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import Core
from fusewright.webgpu.ops.elementwise import pointwise
from fusewright.webgpu.tensor import Tensor


def dequantize_u8(self: Core, q: Tensor, scale: float = 1.0, zero_point: float = 0) -> Tensor:
    """Return `(q − zero_point) · scale`, for uint8 `q`."""
    self.check("dequantize_u8", "q", q, dtypes=("uint8",))
    for name, value in (("scale", scale), ("zero_point", zero_point)):
        Checks("dequantize_u8").number(name, value, -3e38)
    return pointwise(self, "scaled_difference", q.shape, q, zero_point, scale)


def affine_dequantize(
    self: Core, q: Tensor, scale: Tensor, offset: Tensor, group_size: int | None = None
) -> Tensor:
    """Return `q · scale + offset`, for uint8 `q[..., width]` and `scale[..., groups]`.

    Give `group_size` if the last group is shorter than the others.
    """
    op = "affine_dequantize"
    self.check(op, "q", q, dtypes=("uint8",), least_dims=1)
    *leading, width = q.shape
    self.check(op, "scale", scale, (*leading, "groups"))
    self.check(op, "offset", offset, scale.shape)
    groups = scale.shape[-1]
    if group_size is None:
        if width and (not groups or width % groups):
            Checks(op).fail("group_size", f"be given, as {groups} groups do not divide {width}", None)
        group_size = max(width // max(groups, 1), 1)
    Checks(op).integer("group_size", group_size, 1, 2**31 - 1)
    self.check(op, "scale", scale, (*leading, cdiv(width, group_size)))
    out = self.empty(q.shape, op=op)
    uniforms = {"count": q.size, "width": width, "group_size": int(group_size)}
    self.run(op, cdiv(q.size, 256), {"q": q, "scale": scale, "offset": offset}, {"out": out}, uniforms)
    return out
