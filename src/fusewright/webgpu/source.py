"""Renders a template in `shaders/` to WGSL, specialised for its dtypes and constants.

The templates are Jinja, and a line that starts with `#` is a statement. They unroll the loops over register
tiles, which drivers will not do, and generate each tensor's accessors (see `shaders/common/tensors.wgsl`).
"""

import functools
from typing import Any, NamedTuple

import jinja2

from fusewright.ops.quantized_linear.format import CODEBOOKS, SCALE_BITS


class Binding(NamedTuple):
    number: int
    dtype: Any
    writable: bool
    variable: str  # its own name, or that of the output that it aliases


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fusewright.webgpu", "shaders"),
        line_statement_prefix="#",
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    templates.globals.update(CODEBOOKS=CODEBOOKS, SCALE_BITS=SCALE_BITS)
    return templates


def render(
    shader: str, tensors: dict[str, Binding], uniform_types: dict[str, str], constants: dict[str, Any]
) -> str:
    """`uniform_types` gives the WGSL type of each field of the uniform struct `p`."""
    template = _templates().get_template("main.wgsl")
    return template.render(shader=shader, tensors=tensors, uniform_types=uniform_types, **constants)
