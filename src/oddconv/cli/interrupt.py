"""Ctrl-C that works while native code runs.

Python raises KeyboardInterrupt only between bytecodes, so a long ONNX Runtime call or a compilation would
hold it back. A thread hears of the signal at once, and ends the process unless it unwinds by itself in time.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

from oddconv.cli.terminal import say
from oddconv.io.files import discard_unfinished

INTERRUPTED = 128 + signal.SIGINT
_GRACE_SECONDS = 1.5


@contextlib.contextmanager
def prompt_interrupts() -> Iterator[None]:
    """Within this block, Ctrl-C ends the process after at most `_GRACE_SECONDS`, even inside native code."""
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    listener, bell = socket.socketpair()
    bell.setblocking(False)
    finished = threading.Event()
    threading.Thread(target=_watch, args=(listener, finished), daemon=True).start()
    previous = signal.set_wakeup_fd(bell.fileno())
    try:
        yield
    finally:
        finished.set()
        signal.set_wakeup_fd(previous)
        bell.close()


def _watch(listener: socket.socket, finished: threading.Event) -> None:
    with listener:
        while received := listener.recv(1):
            if received[0] == signal.SIGINT and not finished.wait(_GRACE_SECONDS):
                discard_unfinished()
                say("oddconv: interrupted")
                os._exit(INTERRUPTED)
