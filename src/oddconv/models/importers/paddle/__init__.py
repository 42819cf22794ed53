"""Opens PaddlePaddle inference models without Paddle. docs/paddle.md lists what is supported.

`legacy` and `pir` read a file into a `program`, and `weights` its parameters. `translate` then hands each op,
as a `call`, to its function in `converters`, which writes ONNX nodes.
"""

from pathlib import Path

import onnx_ir as ir

from oddconv.models.importers.files import read_bytes
from oddconv.models.importers.paddle import legacy, pir
from oddconv.models.importers.paddle.translate import translate
from oddconv.models.importers.paddle.weights import read_weights


def read(path: Path) -> ir.Model:
    """Turn a `.pdmodel` or PIR `.json`, with the `.pdiparams` beside it, into standard ONNX and our nodes."""
    data = read_bytes(path, "the model")
    try:
        program = (pir if path.suffix.lower() == ".json" else legacy).read_program(data)
    except ValueError as error:
        raise ValueError(f"{path} is not a readable Paddle model: {error}") from error
    declared = {name: program.types[variable] for name, variable in program.parameters}
    weights = read_weights(path.with_suffix(".pdiparams"), declared)
    try:
        return translate(program, weights)
    except ValueError as error:
        raise ValueError(f"the Paddle model {path} cannot be opened: {error}") from error
