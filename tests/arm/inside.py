"""What runs in the Arm Python: a loop that calls these functions for the tests, which run outside it.

Each request and answer is one pickle. Under qemu a kernel would take most of a minute to compile, so there the loop
asks the tests' process for it, which cross-compiles it into the cache that both share.
"""

import functools
import inspect
import io
import pickle
import platform
import sys
import traceback
from unittest import mock

_requests = sys.stdin.buffer


class _Pickler(pickle.Pickler):
    def reducer_override(self, value):
        """A task that a function made from its arguments is made again by that function."""
        if not (inspect.isfunction(value) and value.__closure__):
            return NotImplemented
        maker = value.__globals__[value.__qualname__.split(".")[0]]
        return functools.partial(maker, **inspect.getclosurevars(value).nonlocals), ()


def _send(kind, value):
    message = io.BytesIO()  # so that a failure sends no half of it
    _Pickler(message).dump((kind, value))
    sys.__stdout__.buffer.write(message.getvalue())
    sys.__stdout__.buffer.flush()


@functools.cache
def borrow_compiler():
    """From now on the tests' process compiles the tasks. The planner and the workers' loops are still compiled here."""
    from oddconv.kernels.cpu.compiler import jit, tasks
    from oddconv.kernels.cpu.runtime import executor

    @functools.cache
    def compiled(entry):
        _send("compile", entry)
        with mock.patch.object(jit.Source, "symbol", return_value=pickle.load(_requests)):
            return tasks.compiled(entry)

    executor.compiled = compiled


def processor():
    from oddconv.kernels.cpu.runtime import machine

    return platform.machine(), machine.instruction_set(), machine.host().bfloat16_dot


def run_kernel(operator, kernel, seed, threads):
    """A kernel's result on a seeded case, whose operands end at guard pages. Any work is worth another thread."""
    import oddconv
    from oddconv.ops.operator import definitions
    from tests.kernels.cases import case

    with oddconv.options(threads=threads), mock.patch("oddconv.kernels.cpu.runtime.threads.THREAD_WORK", 1):
        return case(definitions()[operator], seed).run(kernel)


def run_model(path, feeds):
    import oddconv

    return oddconv.load(path).run(feeds)


def run_library(folder, feeds):
    """A built model's outputs, in an onnxruntime that knows nothing of oddconv."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 2
    settings.register_custom_ops_library(str(folder / "liboddconv.so"))
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"), settings, ["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def serve():
    sys.stdout = sys.stderr
    while _requests.peek(1):
        function, arguments = pickle.load(_requests)
        try:
            _send("result", function(*arguments))
        except Exception:
            _send("error", traceback.format_exc())
