"""ONNX Runtime sessions that follow `oddconv.options`, do not spin between runs, and survive a fork."""

import ctypes
import functools
import os
import re
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from oddconv.dispatch.options import current, thread_count

# The opset whose `GridSample` added volumes and renamed the modes, and from which ONNX Runtime's takes float64.
GENERAL_GRID_SAMPLE = 20

_KEPT = 3  # sessions per model, each with its own threads and its own copy of the weights
_NEWEST_TRIED = "1.32"  # of onnxruntime
_SILENT = 4  # errors arrive as exceptions; they need not be logged too
_DTYPES = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
_alive: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    """One serialised model, and a session on it for each thread setting in recent use.

    With `plain`, the session has ONNX Runtime's own defaults but for the thread count. `library` is the path of a
    custom-op library.
    """

    def __init__(self, model: bytes | str, *, plain: bool = False, library: str | None = None) -> None:
        self._model = model
        self._plain = plain
        self._library = library
        self._sessions: dict[tuple[int, tuple[int, ...] | None], Any] = {}
        self._lock = threading.Lock()
        _alive.add(self)

    def open(self) -> Any:
        """The `InferenceSession` for the current thread count and affinity, created on first use."""
        key = (thread_count(), current().affinity)
        if (session := self._sessions.get(key)) is not None:
            return session
        with self._lock, _pinned(key[1]):  # the workers inherit the affinity
            if key not in self._sessions:
                recent = list(self._sessions.items())[1 - _KEPT :]
                self._sessions = dict([*recent, (key, self._create(key[0]))])
            return self._sessions[key]

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        session = self.open()
        with _pinned(current().affinity), _translated("failed"):
            results: list[Any] = session.run(names, feeds)
        return results

    def _create(self, threads: int) -> Any:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.log_severity_level = _SILENT
        if not self._plain:  # spinning workers would hold the cores that our kernels need next
            settings.add_session_config_entry("session.force_spinning_stop", "1")
        with _translated("cannot load the model"):
            if self._library is not None:
                settings.register_custom_ops_library(self._library)
            providers = ["CPUExecutionProvider"]
            return onnxruntime.InferenceSession(self._model, settings, providers, enable_fallback=False)

    def _abandon(self) -> None:
        """A forked child has none of the workers. Freeing a session would wait for them for ever, so it leaks."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._sessions))
        self._sessions = {}
        self._lock = threading.Lock()


def _after_fork() -> None:
    for session in _alive:
        session._abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def _pinned(affinity: tuple[int, ...] | None) -> Iterator[None]:
    if affinity is None:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, affinity)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def _translated(what: str) -> Iterator[None]:
    """Raise ONNX Runtime's errors, which share no base class, as one line without its source locations."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/onnxruntime_src/\S+ (.*?\)( const)? )?", "", str(error))
        text = re.sub(
            r"Non-zero status code returned while running If node. Name:'choose\w*' Status Message: ", "", text
        )
        raise ValueError(f"ONNX Runtime {what}: {' '.join(text.split())}") from error


def output_dtypes(
    node: onnx.NodeProto, inputs: Mapping[str, onnx.TypeProto], opsets: list[onnx.OperatorSetIdProto]
) -> dict[str, ir.DataType]:
    """Ask ONNX Runtime about a node that ONNX knows nothing of, such as one of its own extensions."""
    typed = [onnx.helper.make_value_info(name, type_) for name, type_ in inputs.items()]
    graph = onnx.helper.make_graph([node], "probe", typed, [onnx.ValueInfoProto(name=n) for n in node.output if n])
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    try:
        outputs = Session(model.SerializeToString()).open().get_outputs()
    except ValueError:
        return {}
    return {output.name: _DTYPES[output.type] for output in outputs if output.type in _DTYPES}


class RuntimeKernel(NamedTuple):
    """The opsets and dtypes that one of ONNX Runtime's CPU kernels serves."""

    opsets: range
    dtypes: dict[str, set[ir.DataType]]  # by the name of a type in the op's schema


@functools.cache
def kernels() -> dict[tuple[str, str], list[RuntimeKernel]]:
    """ONNX Runtime's CPU kernels by domain and op type, its own extensions included."""
    import onnxruntime

    try:
        return _read_kernels()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ImportError(
            f"oddconv cannot read the list of kernels of onnxruntime {onnxruntime.__version__} ({error}); "
            f"pip install 'onnxruntime<={_NEWEST_TRIED}'"
        ) from error


def _read_kernels() -> dict[tuple[str, str], list[RuntimeKernel]]:
    """Read the list of kernels from ONNX Runtime's private module, since no public function gives it."""
    from onnxruntime.capi import _pybind_state

    found: dict[tuple[str, str], list[RuntimeKernel]] = {}
    for kernel in _pybind_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            first, last = kernel.version_range
            listed = kernel.type_constraints.items()
            dtypes = {name: {_DTYPES[each] for each in types if each in _DTYPES} for name, types in listed}
            found.setdefault((kernel.domain, kernel.op_name), []).append(RuntimeKernel(range(first, last + 1), dtypes))
    return found
