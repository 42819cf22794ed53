"""spconv's kernel timer, which clients pass around. It is always off."""

from contextlib import AbstractContextManager, nullcontext

REFUSAL = "benchmark=True, enable_timer=True and CUDAKernelTimer(True) are spconv's own timers; use torch.profiler"


class CUDAKernelTimer:
    enable = False

    def __init__(self, enable: bool = True) -> None:
        if enable:
            raise ValueError(REFUSAL)

    def namespace(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def record(self, name: str, stream: int = 0) -> AbstractContextManager[None]:
        return nullcontext()

    def get_all_pair_time(self) -> dict[str, float]:
        return {}

    @staticmethod
    def collect_by_name(name: str, res: dict[str, float]) -> dict[str, float]:
        return {path: time for path, time in res.items() if name in path.split(".")}
