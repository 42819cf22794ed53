"""Batch norm over the rows of every process."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverProcesses.apply(grad, ctx.group), None


class DistributedBatchNorm(nn.BatchNorm1d):
    """Batch norm whose training statistics cover the rows of every process, on CPUs or GPUs.

    Every process must call it, with or without rows. Outside `torch.distributed` it is `BatchNorm1d`.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **options)
        self.process_group = process_group

    def forward(self, input: Tensor) -> Tensor:
        features = input
        if not (self.training and dist.is_available() and dist.is_initialized()):
            return super().forward(features)
        if features.dim() not in (2, 3) or features.shape[1] != self.num_features:
            raise ValueError(f"features must have shape (n, {self.num_features}), got {tuple(features.shape)}")
        # Two passes, since the mean of the squares would cancel against the square of the mean.
        x = features.movedim(1, -1).to(torch.promote_types(features.dtype, torch.float32))
        rows = x.flatten(0, -2)
        totals = self._sum(torch.cat([rows.sum(0), rows.new_full((1,), rows.shape[0])]))
        count = totals[-1].detach()
        centred = x - totals[:-1] / count.clamp(min=1)
        squares = self._sum(centred.square().flatten(0, -2).sum(0))
        self._track(totals[:-1].detach(), squares.detach(), count)
        factor = torch.rsqrt(squares / count.clamp(min=1) + self.eps)
        out = centred * (factor if self.weight is None else factor * self.weight)
        return (out if self.bias is None else out + self.bias).to(features.dtype).movedim(-1, 1)

    def _sum(self, values: Tensor) -> Tensor:
        total: Tensor = _SumOverProcesses.apply(values, self.process_group)
        return total

    def _track(self, total: Tensor, squares: Tensor, count: Tensor) -> None:
        """Update the running statistics, unless fewer than two rows leave the variance undefined."""
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        enough = count > 1
        self.num_batches_tracked += enough
        batches = self.num_batches_tracked.clamp(min=1).to(total.dtype)
        share = enough * (1 / batches if self.momentum is None else total.new_full((), self.momentum))
        for running, value in (
            (self.running_mean, total / count.clamp(min=1)),
            (self.running_var, squares / (count - 1).clamp(min=1)),
        ):
            running += (value - running) * share
