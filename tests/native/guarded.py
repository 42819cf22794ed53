"""Running a built model's nodes on spoilt inputs, in `c/guarded.c`: against guard pages, under sanitizers."""

import functools
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from oddconv.kernels.cpu.rulebook.every_row import Groups
from oddconv.kernels.cpu.runtime import machine
from oddconv.models.nodes.shared.native import DOMAIN
from oddconv.native import building, linking
from oddconv.native.graph import built_graph
from oddconv.native.targets import target_named
from tests.native.support import session_of

SANITIZED = ("-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wall", "-Werror")
ODD_FLOATS = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**63, 1e-45, 0, -1, 1e6, -1e6]


class Case(NamedTuple):
    node: int
    inputs: list[np.ndarray]
    starve: bool = False  # also fail each of its requests for memory or threads, in turn
    shift: int = 0  # bytes by which the inputs' addresses are off, to try the harness itself

    def encoded(self):
        parts = [np.int64([self.node, self.starve, self.shift, len(self.inputs)])]
        for x in self.inputs:
            parts += np.int64([onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.ndim, *x.shape]), x
        return b"".join(part.tobytes() for part in parts)


class Guarded:
    """A model's parts in `folder`, linked both as a library and into the harness."""

    def __init__(self, path, folder):
        self.folder = folder
        self.target = target_named(None)
        with machine.forced(self.target.machine):
            self.graph = built_graph(path)
        self.files = building.write_parts(self.graph, self.target, folder)
        (folder / "liboddconv.so").write_bytes(linking.link(folder, self.files, self.target))
        self.compile(Path(__file__).with_name("c") / "guarded.c", "-o", "guarded")

    def compile(self, *words):
        command = ["gcc", *SANITIZED, "-I.", f"-I{linking.SOURCES}", *self.files, *words]
        subprocess.run(command, cwd=self.folder, check=True)

    @functools.cached_property
    def _exposed(self):
        """Our nodes, and a session that gives all that they read."""
        model = onnx.load_from_string(self.graph.content)
        nodes = [node for node in model.graph.node if node.domain == DOMAIN]
        declared = {value.name for value in (*model.graph.input, *model.graph.output)}
        inner = sorted({name for node in nodes for name in node.input} - declared)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        onnx.save(model, self.folder / "model.onnx")
        return nodes, session_of(self.folder)

    def cases(self, feeds):
        """What each node is given when the model runs on `feeds`."""
        nodes, session = self._exposed
        names = [value.name for value in session.get_outputs()]
        values = dict(zip(names, session.run(names, feeds), strict=True)) | feeds
        plans = [onnx.helper.get_node_attr_value(node, "plan") for node in nodes]
        return [Case(plan, [values[name] for name in node.input]) for plan, node in zip(plans, nodes, strict=True)]

    def trusted(self, node):
        """The numbers of a sparse layer's inputs that come with its rulebook, and so never from the user alone."""
        names = [each.name for each in self.graph.nodes[node].inputs]
        with_rulebook = ("coords", "table", *Groups._fields) if "table" in names else ()
        return [number for number, name in enumerate(names) if name in with_rulebook]

    def run(self, cases):
        """Each case's line. A crash, a hang or any other fault fails the test, and shows the case."""
        done = subprocess.run([self.folder / "guarded"], input=b"".join(map(Case.encoded, cases)), capture_output=True)
        lines = done.stdout.decode().splitlines()
        for case, line in zip(cases, [*lines, f"fault: status {done.returncode}"], strict=False):
            if line.startswith("fault"):
                label = self.graph.nodes[case.node].label
                raise AssertionError(f"{label}: {line}\n{done.stderr.decode()[:1500]}\n{case.inputs}")
        assert done.returncode == 0, done.stderr.decode()
        return lines


def spoilt(case, rng, kept=()):
    """A case with one to three changes, most of which pass the checks of shapes. The inputs in `kept` stay."""
    inputs = list(case.inputs)
    changes = [_odd_values] * 5 + [_resize_alike] * 4 + [_shuffle, _resize_one, _other_type_or_rank]
    for _ in range(rng.integers(1, 4) if inputs else 0):
        changes[rng.integers(len(changes))](inputs, rng.integers(len(inputs)), rng)
    return Case(case.node, [case.inputs[i] if i in kept else x for i, x in enumerate(inputs)])


def _odd_values(inputs, which, rng):
    x = inputs[which] = inputs[which].copy()
    if x.dtype.kind == "i":
        most = np.iinfo(x.dtype).max
        sizes = [n + step for each in inputs for n in each.shape for step in (-1, 0, 1)]
        odd = [0, 1, -1, -2, most, -most - 1, most // 2 + 1, 2**15, 2**21, 2**31 - 1, *sizes[:9]]
    else:
        odd = ODD_FLOATS
    chosen = rng.choice(odd, rng.integers(1, 4))
    count = rng.choice([1, 1, 3, 4 * x.size])
    if x.size:
        with np.errstate(all="ignore"):
            x.flat[rng.integers(x.size, size=count)] = rng.choice(chosen, count).astype(x.dtype)


def _resized(x, old, new):
    for axis in [axis for axis, n in enumerate(x.shape) if n == old]:
        shape = (*x.shape[:axis], new, *x.shape[axis + 1 :])
        x = x.take(np.arange(new) % old, axis) if old else np.zeros(shape, x.dtype)
    return x


def _resize_alike(inputs, which, rng):
    """Give every axis of some length another."""
    old = rng.choice(inputs[which].shape or [1])
    new = rng.choice([0, 1, 2, max(old - 1, 0), old + 1, rng.integers(2 * old + 20)])
    resized = [_resized(x, old, new) if x.shape.count(old) < 3 else x for x in inputs]
    if all(x.size < 2**18 for x in resized):
        inputs[:] = resized


def _resize_one(inputs, which, rng):
    alone = [inputs[which]]
    _resize_alike(alone, 0, rng)
    inputs[which] = alone[0]


def _shuffle(inputs, which, rng):
    inputs[which] = rng.permuted(inputs[which].ravel()).reshape(inputs[which].shape)


def _other_type_or_rank(inputs, which, rng):
    x = inputs[which]
    nine_axes = (*x.shape, *[1] * (9 - x.ndim))
    others = [x.ravel(), x[None], x.reshape(nine_axes), np.zeros((), x.dtype), np.zeros(x.shape, np.uint8)]
    inputs[which] = others[rng.integers(len(others))]
