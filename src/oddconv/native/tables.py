"""A model's plans as C: the tables that `c/plans.h` declares, and one blob of the arrays that they point to."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.dispatch.options import MAX_THREADS
from oddconv.kernels.cpu.compiler import tasks
from oddconv.kernels.cpu.compiler.tasks import Entry
from oddconv.kernels.cpu.runtime import planner, threads
from oddconv.kernels.cpu.runtime.assembly import Assembly, Word
from oddconv.models.nodes.record import records
from oddconv.models.nodes.shared.native import DOMAIN, NativeNode

BLOB = "constants.bin"
_LINE = 64  # bytes, on which every array starts
_LABEL = 300  # bytes of a node's name, which leave room for the rest of a message
_PLANNER = "LAUNCHES FREE END TEAM ANSWER SUBJECT AMOUNT ALLOCATE OUTPUT LAUNCH FAIL DONE"
_TASKS = "THREADS CLAIMED SCRATCH SCRATCH_STEP LINE"


class Assembled(NamedTuple):
    node: NativeNode
    assembly: Assembly

    @staticmethod
    def of(node: NativeNode) -> "Assembled":
        return Assembled(node, Assembly(node.plan.steps))


def numbers_header() -> str:
    """The numbers that the C shares with the planner and the tasks."""
    numbers = {name: getattr(planner, name) for name in _PLANNER.split()}
    numbers |= {name: getattr(tasks, name) for name in _TASKS.split()}
    listed = "".join(f"    {name} = {value},\n" for name, value in {**numbers, "MAX_THREADS": MAX_THREADS}.items())
    return f"enum {{\n{listed}}};\n#define DOMAIN {c_string(DOMAIN)}\n"


def c_string(text: str) -> str:
    """A C string. Node names come from the user's file, so all but letters and digits is escaped."""
    plain = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 _.,:/-[]{}()"
    content = text.encode("utf-8", "replace").replace(b"\0", b" ")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in content) + '"'


def _array(kind: str, items: Iterable[str]) -> str:
    """An array as an expression. C has no empty ones."""
    listed = ", ".join(items)
    return f"(const {kind}[]){{{listed}}}" if listed else "0"


def _integers(values: Iterable[int]) -> str:
    return _array("int64_t", map(str, values))


def _tensor(name: str, dtype: str, number: int, address: int, shape: Sequence[int]) -> str:
    code = int(ir.DataType.from_numpy(np.dtype(dtype)))
    return f"{{{c_string(name)}, {code}, {number}, {address}, {len(shape)}, {_integers(shape)}}}"


class Tables:
    """Writes the C. `symbols` has the function of each task, and `advance` is the planner's.

    Attributes:
        source: The C file.
        blob: What it includes as `BLOB`.
    """

    def __init__(self, nodes: Sequence[Assembled], symbols: Mapping[Entry, str], advance: str, model: int) -> None:
        self.blob = bytearray(_LINE)
        self._offsets: dict[int, int] = {}
        self._symbols = symbols
        listed = [self._node(each) for each in nodes]
        lines = [
            '#include "plans.h"',
            f'__asm__(".pushsection .rodata\\n.balign {_LINE}\\nconstants:\\n.incbin \\"{BLOB}\\"\\n.popsection");',
            'extern const char constants[] __attribute__((visibility("hidden")));',
            f"void {advance}(int64_t block);",
            *(f"void {symbol}(int64_t block, int64_t thread);" for symbol in dict.fromkeys(symbols.values())),
            f"const Model built_model = {{INT64_C({model}), {advance}, {len(nodes)}, {_array('Node', listed)},",
            f"    {len(records())}, {_array('char *const', map(c_string, records()))}}};",
        ]
        self.source = "\n".join(lines) + "\n"

    def _address(self, values: Array) -> str:
        if id(values) not in self._offsets:
            self._offsets[id(values)] = len(self.blob)
            self.blob += values.tobytes()
            self.blob += bytes(-len(self.blob) % _LINE)
        return f"(int64_t)(constants + {self._offsets[id(values)]})"

    def _words(self, words: Iterable[Word]) -> list[str]:
        return [f"(int64_t){word % 2**64}u" if isinstance(word, int) else self._address(word) for word in words]

    def _node(self, assembled: Assembled) -> str:
        node, assembly = assembled
        inputs = []
        for number, (name, _, dtype, address, shape) in enumerate(node.inputs):
            places = [assembly.place(size) for size in shape]
            inputs.append(_tensor(name, dtype, number, assembly.place(address), places))
        results = [_tensor(r.name, r.dtype, node.outputs.index(r.name), r.place, r.shape) for r in assembly.results]
        failures = [
            f"{{{c_string(message)}, {len(values)}, {_integers(values)}}}" for message, values in assembly.failures
        ]
        launches: list[str] = []
        for entry, words in assembly.jobs:
            launches += f"(int64_t){self._symbols[entry]}", f"(int64_t){_array('int64_t', self._words(words))}"
        block = self._words(assembly.block)
        block[planner.CODE] = f"(int64_t){_integers(assembly.code)}"
        block[planner.LAUNCHES] = f"(int64_t){_array('int64_t', launches)}"
        block[planner.THREAD_WORK] = str(threads.THREAD_WORK)
        block[planner.PATIENCE] = "INT64_MAX"
        fields = [
            c_string(node.label.encode("utf-8", "replace")[:_LABEL].decode("utf-8", "ignore")),
            f"{len(block)}, {_array('int64_t', block)}",
            str(assembly.room),
            f"{len(inputs)}, {_array('Tensor', inputs)}",
            f"{len(node.outputs)}, {_array('Tensor', results)}",
            _array("Failure", failures),
        ]
        return "\n{" + ",\n ".join(fields) + "}"
