"""Layers on sites that have several rows, with the kernels that know one row for each tap of each output.

The rows of a site are merged, by their sum or their maximum, into a row that is appended to the features, and a copy
of the table names that row. Which taps do so is spconv's rule:

| Tap | Reads | For |
|---|---|---|
| Any of a strided, transposed or inverse layer | All rows of its site | Every output |
| Before a submanifold layer's centre | All rows of its site | The first row of the output's site |
| The centre | The output's own row | Every output |
| After the centre | The first row of its site | Every output |
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.base.checks import AttributeValues
from oddconv.dispatch.binding import Operands
from oddconv.kernels.gpu.frames import HALVES
from oddconv.ops.indices import Indices
from oddconv.ops.rulebook import NO_CENTRE
from oddconv.ops.table import Rulebook
from oddconv.torch.engine import bridge

Run = Callable[[Operands, AttributeValues], Tensor]
Differentiate = Callable[[Operands, AttributeValues], dict[str, Tensor]]


class Repeats(NamedTuple):
    """Row `rows[i]` of n goes into the appended row `n + groups[i]`, of which there are `count`."""

    rows: Tensor
    groups: Tensor
    count: int  # type: ignore[assignment]
    table: Rulebook  # names the appended rows too

    def run(self, run: Run, operands: Operands, attributes: AttributeValues) -> Tensor:
        """Convolve or pool. Half types are widened, since a merged row may be beyond their range."""
        wide = self._operands(operands, attributes)
        if attributes.get("mode") == "average":
            out = run(wide, {"mode": "sum"}) / self._rows_read(wide["features"])
        else:
            out = run(wide, attributes)
        return out.to(operands["features"].dtype)

    def gradients(
        self, differentiate: Differentiate, operands: Operands, attributes: AttributeValues
    ) -> dict[str, Tensor]:
        """The gradients of `run`, for code that autograd does not follow. `operands` include `grad`."""
        features = operands["features"]
        wide = self._operands(operands, attributes)
        if attributes.get("mode") == "average":
            wide["grad"] = wide["grad"] / self._rows_read(wide["features"])
            attributes = {"mode": "sum"}
        found = differentiate(wide, attributes)
        if "features" in found:
            own, appended = found["features"].split([len(features), self.count])
            if attributes.get("mode") == "max":
                found["features"] = own.scatter_add(0, self._largest(features), appended)
            else:
                found["features"] = _added(own.clone(), self.rows, appended[self.groups])
        return found

    def _operands(self, operands: Operands, attributes: AttributeValues) -> Operands:
        wide = {name: x.float() if getattr(x, "dtype", None) in HALVES else x for name, x in operands.items()}
        features = wide["features"]
        if attributes.get("mode") == "max":
            merged = features.gather(0, self._largest(features.detach()))
        else:
            merged = self._sums(features)
        return {**wide, "features": torch.cat([features, merged]), "table": self.table}

    def _sums(self, features: Tensor) -> Tensor:
        return _added(features.new_zeros(self.count, features.shape[1]), self.groups, features[self.rows])

    def _largest(self, features: Tensor) -> Tensor:
        """[count, C]: the first row that has each group's maximum."""
        values = features[self.rows]
        groups = self.groups[:, None].expand_as(values)
        shape = self.count, values.shape[1]
        best = values.new_zeros(shape).scatter_reduce_(0, groups, values, "amax", include_self=False)
        wins = (values == best[self.groups]) | values.isnan()
        rows = torch.where(wins, self.rows[:, None], len(features))
        return rows.new_zeros(shape).scatter_reduce_(0, groups, rows, "amin", include_self=False)

    def _rows_read(self, extended: Tensor) -> Tensor:
        """[outputs, 1]: how many of the original rows each output reads, and at least 1."""
        ones = extended.new_ones(len(extended) - self.count, 1)
        sizes = torch.cat([ones, self._sums(ones), ones.new_zeros(1, 1)])
        return sizes[self.table.array].sum(0).clamp_(min=1)


def _added(sums: Tensor, places: Tensor, rows: Tensor) -> Tensor:
    """Add rows in place, by the call that keeps their order on that device."""
    return sums.index_add_(0, places, rows) if sums.is_cpu else sums.index_put_((places,), rows, accumulate=True)


def first_rows(coords: Tensor) -> Tensor:
    """[n]: the first row at each row's site, for sites that a rulebook has accepted. It does not wait for a device."""
    coords = coords.long()
    spans = torch.cat([coords, coords.new_zeros(1, coords.shape[1])]).amax(0) + 1
    keys = coords[:, 0].contiguous()
    for axis in range(1, coords.shape[1]):
        keys = keys * spans[axis] + coords[:, axis]
    in_order, rows = keys.sort(stable=True)
    return rows[torch.searchsorted(in_order, keys)]


def of_sites(rulebook: Rulebook, sites: Indices, centre: int) -> Repeats | None:
    """For a rulebook that was built on `sites`. None if they are known, or found, to be distinct."""
    if rulebook.has_distinct_sources or not len(sites.array):
        return None
    coords: Tensor = sites.array
    stream = torch.cuda.current_stream(coords.device) if coords.is_cuda else None  # another's may not be written yet

    def make() -> list[Repeats | None]:
        firsts = sites.derived((first_rows, stream), lambda: first_rows(coords))
        return [_of_first_rows(rulebook, firsts, centre)]

    return rulebook.derived((Repeats, centre, stream), make)[0]


def _of_first_rows(rulebook: Rulebook, firsts: Tensor, centre: int) -> Repeats | None:
    """The host merges only the sites that repeat. A device merges all, so that nobody waits to learn which do."""
    inputs = len(firsts)
    every = torch.arange(inputs, device=firsts.device)
    is_later = firsts != every
    if bridge.on_host(firsts):
        repeated = firsts[is_later].unique()
        if not len(repeated):
            return None
        count = len(repeated)
        stand_ins = every.index_put((repeated,), torch.arange(inputs, inputs + count))[firsts]
        rows = every[stand_ins >= inputs]
    else:
        count = inputs
        stand_ins = firsts + inputs
        rows = every
    groups = stand_ins[rows] - inputs
    renamed = torch.cat([stand_ins, stand_ins.new_full((1,), -1)]).int()
    table: Tensor = rulebook.array
    if centre == NO_CENTRE:
        return Repeats(rows, groups, count, Rulebook(renamed[table], {"structure": rulebook.structure}))
    before = renamed[table[:centre]].masked_fill_(is_later, -1)
    return Repeats(rows, groups, count, Rulebook(torch.cat([before, table[centre:]])))
