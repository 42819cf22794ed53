"""`oddconv inspect`: what a model takes and gives, and who runs each of its nodes."""

import json
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

import oddconv
from oddconv.base.checks import Array
from oddconv.cli.flags import InputOptions, ModelPath, SampleInputs, with_input_flags
from oddconv.cli.inputs import read_inputs
from oddconv.cli.terminal import describe, print_table
from oddconv.dispatch.registry import Candidate, Choice
from oddconv.models.samples import sample_inputs

if TYPE_CHECKING:
    from oddconv.models import Model, TensorInfo


class _Step(NamedTuple):
    """One step of the model, with the kernel that runs it and those that competed."""

    name: str
    op: str
    kernel: str | None  # None if unknown
    candidates: list[Candidate]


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
        "steps": [step._asdict() | {"candidates": [each._asdict() for each in step.candidates]} for step in steps],
        "note": note,
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(loaded, steps, note)


def _tensor(info: "TensorInfo") -> dict[str, object]:
    return {"name": info.name, "dtype": None if info.dtype is None else str(info.dtype), "shape": info.shape}


def _steps(model: "Model", given: dict[str, Array]) -> tuple[list[_Step], str | None]:
    """The model's steps, and a note if their kernels are unknown. Kernels are chosen by shape, so it runs once."""
    try:
        timings = model.profile(given or sample_inputs(model))
    except (ValueError, TypeError) as error:
        if given:
            raise
        steps = [_step(name, op, "onnxruntime" if op == "onnxruntime" else None) for name, op in model.steps]
        return steps, f"give real inputs to see the kernels; made-up ones failed ({describe(error)})"
    return [_step(t.name, t.op, t.kernel, t.choice) for t in timings], None


def _step(name: str, op: str, kernel: str | None, choice: Choice | None = None) -> _Step:
    return _Step(name, op, kernel, list(choice.candidates) if choice else [])


def _print(model: "Model", steps: list[_Step], note: str | None) -> None:
    found = [f"{dialect}: {count} {op}" for (dialect, op), count in model.dialects.items()]
    stored = [f"{key}: {value}" for key, value in model.metadata.items() if key.startswith("oddconv.")]
    for title, lines in (("inputs", model.inputs), ("outputs", model.outputs), ("dialects", found + stored)):
        print(title, *(f"  {line}" for line in lines or ["none"]), sep="\n")
    rows = [[step.op, step.kernel or "?", step.name, _why(step.candidates)] for step in steps]
    print()
    print_table(["op", "kernel", "node", "why"], rows)
    if note:
        print(note)


def _why(candidates: list[Candidate]) -> str:
    return "; ".join(
        f"{c.name} declined: {c.reason}" if c.score is None else f"{c.name} scores {c.score:g}" for c in candidates
    )
