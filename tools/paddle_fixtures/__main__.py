"""Export small Paddle models with Paddle's own answers, for tests/paddle.

    python -m venv paddle-env && paddle-env/bin/pip install paddlepaddle==3.3.1 setuptools
    paddle-env/bin/python -m tools.paddle_fixtures tests/paddle/fixtures [NAME...]

Paddle 3 writes the PIR format. Run it again with paddlepaddle==2.6.2 for the legacy one. Each model's fixture is one
archive of its files and two sets of inputs and outputs.

The name `cases` stands for the archive of every single-op case. Give that name alone with 3.0.0, 3.1.1 and 3.2.2, for
the ops whose rules changed among them.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import paddle

from tools.paddle_fixtures import detectors, operators, sweep

MODELS = {**operators.MODELS, **detectors.MODELS}


def export(name: str, folder: Path) -> None:
    paddle.seed(0)
    rng, model = np.random.default_rng(0), MODELS[name]()
    model.eval()
    examples = [model.example(rng, second) for second in (False, True)]
    for suffix, inputs in zip(("", "2"), examples, strict=True):
        outputs = model(*map(paddle.to_tensor, inputs.values()))
        np.savez(folder / f"inputs{suffix}.npz", **inputs)
        np.savez(folder / f"expected{suffix}.npz", *(output.numpy() for output in outputs))
    specs = [  # an axis is free if the two examples differ on it
        paddle.static.InputSpec(
            [n if n == m else None for n, m in zip(a.shape, b.shape, strict=True)], a.dtype.name, key
        )
        for (key, a), b in zip(examples[0].items(), examples[1].values(), strict=True)
    ]
    paddle.jit.save(paddle.jit.to_static(model, input_spec=specs, full_graph=True), str(folder / "model"))
    if (legacy := folder / "model.pdmodel").exists():
        legacy.write_bytes(sweep.without_call_stacks(legacy.read_bytes()))


def main(target: str, *names: str) -> None:
    kind = "legacy" if paddle.__version__.startswith("2.") else "pir"
    Path(target).mkdir(parents=True, exist_ok=True)
    for name in [name for name in names or MODELS if name != "cases"]:
        with tempfile.TemporaryDirectory() as folder:
            export(name, Path(folder))
            with zipfile.ZipFile(Path(target, f"{name}_{kind}.zip"), "w") as archive:
                for path in sorted(Path(folder).iterdir()):
                    if path.suffix != ".info":
                        archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    if not names or "cases" in names:
        sweep.write_archive(Path(target))


if __name__ == "__main__":
    main(*sys.argv[1:])
