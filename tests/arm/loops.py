"""NEON's inner loops, as `oddconv build --target aarch64` compiles them.

`python -m tests.arm.loops` prints each one's instructions, and the cycles that llvm-mca predicts for a pass.
"""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from oddconv.cli.demo.ground import MODEL
from oddconv.kernels.cpu.compiler import tasks
from oddconv.kernels.cpu.runtime import machine
from oddconv.native import objects, tables
from oddconv.native.graph import built_graph
from oddconv.native.targets import TARGETS
from tests.native import dense_cases


def _attention(channels):
    case = dense_cases.attention()

    def widened(shapes):
        return shapes | {"value": (*shapes["value"][:3], channels)}

    return case._replace(shapes=lambda *sizes: widened(case.shapes(*sizes)), declared=widened(case.declared))


TARGET = TARGETS["aarch64"]
DENSE = {
    "deformable": dense_cases.deform(channels=70, outputs=64),
    "dcnv3": dense_cases.aggregate(),
    "transposed": dense_cases.transposed((4, 4), [2, 2], pads=[1] * 4),
    "attention": _attention(channels=32),
}
CORES = ("cortex-a55", "cortex-a72")
_PASSES = 100


class Loop(NamedTuple):
    """Of the kernel's runs of straight code that have a `marker`, the one with most of the `useful` instructions."""

    kernel: str
    marker: str
    useful: tuple[str, ...]

    def count(self, block):
        return sum(line.split()[0] in self.useful for line in block)

    def instructions(self):
        marked = [block for block in blocks(compiled(self.kernel).assembly) if self.marker in "".join(block)]
        return max(marked, key=self.count)


LOOPS = {
    "tile product": Loop("sparse_conv.forward.convolve", "fmla", ("fmla",)),
    "deformable blend": Loop("deform.forward.convolve", "fmul", ("fmul", "fmla")),
    "depthwise blend": Loop("deform.depthwise.convolve", "fmul", ("fmul", "fmla")),
    "sparse listing": Loop("sparse_conv.forward.convolve", "cmgt", ("cmgt", "cmge")),
    "transposed": Loop("transposed.planar.convolve", "fmla", ("fmla",)),
    "attention": Loop("attention.forward.attend", "csel", ("fmla",)),
}


class Code(NamedTuple):
    llvm: str
    assembly: str


def code_of(source):
    back_end, module = objects.optimised(source, TARGET)
    back_end.set_asm_verbosity(True)  # which marks the blocks that need no label
    return Code(str(module), back_end.emit_assembly(module))


@functools.cache
def _sources():
    """The kernels of the dense layers and of the demo's model, by label."""
    with tempfile.TemporaryDirectory() as folder, machine.forced(TARGET.machine):
        graphs = [built_graph(path) for path in (dense_cases.save(Path(folder, "dense.onnx"), DENSE), MODEL)]
    jobs = [job for graph in graphs for node in graph.nodes for job in tables.Assembled.of(node).assembly.jobs]
    return {source.label: source for source in (tasks.source(job.entry) for job in jobs)}


@functools.cache
def compiled(label):
    return code_of(_sources()[label])


def blocks(assembly):
    """The instructions of each run of straight code, without a plain jump at its end."""
    texts = re.split(r"^(?:\.LBB\d+_\d+|// %bb\.\d+):", assembly, flags=re.MULTILINE)
    return [re.findall(r"^\t(?!b\t)([a-z][^/\n]*)", text, flags=re.MULTILINE) for text in texts]


def cycles(instructions, core):
    command = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_PASSES}"]
    report = subprocess.run(command, input="\n".join(instructions), capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / _PASSES


if __name__ == "__main__":
    print("| Loop | Instructions | Useful |", " | ".join(CORES), "|")
    for name, loop in LOOPS.items():
        block = loop.instructions()
        predicted = " | ".join(f"{cycles(block, core):.0f}" for core in CORES)
        print(f"| {name} | {len(block)} | {loop.count(block)} | {predicted} |")
