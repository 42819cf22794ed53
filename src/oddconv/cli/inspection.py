"""`oddconv inspect`: what a model takes and gives, and who runs each of its nodes."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

import oddconv
from oddconv.cli.flags import InputOptions, ModelPath, SampleInputs, with_input_flags
from oddconv.cli.inputs import read_inputs
from oddconv.cli.terminal import describe, print_table
from oddconv.dispatch.registry import Choice
from oddconv.models.samples import sample_inputs

if TYPE_CHECKING:
    from oddconv.models import Model, TensorInfo


@with_input_flags
def inspect(
    model: ModelPath,
    inputs: SampleInputs = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    *,
    reading: InputOptions,
) -> None:
    """Show a model's inputs, outputs and dialects, and which kernel gets each node."""
    loaded = oddconv.load(model)
    given = read_inputs(loaded, inputs or [], reading).arrays
    steps, note = _steps(loaded, given)
    report = {
        "inputs": [_tensor(info) for info in loaded.inputs],
        "outputs": [_tensor(info) for info in loaded.outputs],
        "dialects": [{"dialect": name, "op": op, "nodes": count} for (name, op), count in loaded.dialects.items()],
        "metadata": loaded.metadata,
        "steps": steps,
        "note": note,
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(loaded, report)


def _tensor(info: "TensorInfo") -> dict[str, Any]:
    return {"name": info.name, "dtype": None if info.dtype is None else str(info.dtype), "shape": info.shape}


def _steps(model: "Model", given: dict[str, Any]) -> tuple[list[dict[str, Any]], str | None]:
    """Kernels are chosen by shape, so the model runs once."""
    try:
        timings = model.profile(given or sample_inputs(model))
    except (ValueError, TypeError) as error:
        if given:
            raise
        steps = [_step(name, op, "onnxruntime" if op == "onnxruntime" else None) for name, op in model.steps]
        return steps, f"give real inputs to see the kernels; made-up ones failed ({describe(error)})"
    return [_step(t.name, t.op, t.kernel, t.choice) for t in timings], None


def _step(name: str, op: str, kernel: str | None, choice: Choice | None = None) -> dict[str, Any]:
    candidates = [candidate._asdict() for candidate in choice.candidates] if choice else []
    return {"name": name, "op": op, "kernel": kernel, "candidates": candidates}


def _print(model: "Model", report: dict[str, Any]) -> None:
    found = [f"{entry['dialect']}: {entry['nodes']} {entry['op']}" for entry in report["dialects"]]
    stored = [f"{key}: {value}" for key, value in model.metadata.items() if key.startswith("oddconv.")]
    for title, lines in (("inputs", model.inputs), ("outputs", model.outputs), ("dialects", found + stored)):
        print(title, *(f"  {line}" for line in lines or ["none"]), sep="\n")
    rows = [[step["op"], step["kernel"] or "?", step["name"], _why(step["candidates"])] for step in report["steps"]]
    print()
    print_table(["op", "kernel", "node", "why"], rows)
    if report["note"]:
        print(report["note"])


def _why(candidates: list[dict[str, Any]]) -> str:
    return "; ".join(
        f"{c['name']} declined: {c['reason']}" if c["score"] is None else f"{c['name']} scores {c['score']:g}"
        for c in candidates
    )
