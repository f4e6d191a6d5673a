"""From a file in `shaders/` to WGSL for one choice of dtypes and constants.

The files are Jinja templates: a line that starts with `#` is a statement. That unrolls the loops over
registers, which drivers will not do, and gives each tensor its accessors (see `shaders/common/tensors.wgsl`).
"""

import functools
from typing import Any, NamedTuple

import jinja2


class Binding(NamedTuple):
    number: int
    dtype: Any
    written: bool
    variable: str  # its own name, or that of the output whose memory it shares


@functools.cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("fusewright.webgpu", "shaders"),
        line_statement_prefix="#",
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )


def source(name: str, tensors: dict[str, Binding], numbers: dict[str, str], constants: dict[str, Any]) -> str:
    """`numbers` gives the WGSL type of each field of the uniform `p`."""
    return (
        _templates()
        .get_template("main.wgsl")
        .render(shader=name, tensors=tensors, numbers=numbers, **constants)
    )
