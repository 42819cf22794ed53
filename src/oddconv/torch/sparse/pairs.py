"""A rulebook's table [taps, outputs] in spconv's other forms, and back. -1 marks what is missing in all of them.

spconv's native form is `pairs` [2, taps, inputs], each tap's input rows and then its output rows, with `counts` [taps].
A submanifold layer counts only the taps before the centre: the centre is the identity, and the rest mirror those.
Where a site repeats, the pairs have all its rows, and a table only the first.
"""

import torch
from torch import Tensor

from oddconv.ops.rulebook import NO_CENTRE
from oddconv.ops.table import Rulebook
from oddconv.torch.sparse_core.repeats import Repeats


def _is_mirrored(subm: bool, taps: int) -> bool:
    return subm and taps % 2 == 1


def _scattered(sources: Tensor, targets: Tensor, present: Tensor, rows: int) -> Tensor:
    """The table [taps, rows] that has at each target the first of its present sources."""
    table = sources.new_full((sources.shape[0], rows + 1), -1, dtype=torch.int32)
    table.scatter_reduce_(1, torch.where(present, targets, rows).long(), sources.int(), "amin", include_self=False)
    return table[:, :rows].contiguous()


def reverse(table: Tensor, inputs: int) -> Tensor:
    """[taps, inputs]: the first output row that reads each input row."""
    outputs = torch.arange(table.shape[1], device=table.device).expand_as(table)
    return _scattered(outputs, table, table >= 0, inputs)


def readers(table: Tensor, firsts: Tensor, centre: int) -> Tensor:
    """The same for a layer's table, where `firsts` [inputs] has the first row at each row's site."""
    own = reverse(table, len(firsts))
    return own[:, firsts] if centre == NO_CENTRE else torch.cat([own[:centre, firsts], own[centre:]])


def of_layer(table: Tensor, firsts: Tensor, centre: int) -> tuple[Tensor, Tensor]:
    """`pairs` and `counts`, in the order of spconv's CPU build: by input row, and mirrored taps as their mirrors."""
    outputs = readers(table, firsts, centre)
    inputs = torch.arange(len(firsts), dtype=torch.int32, device=table.device).expand_as(outputs)
    pairs = torch.stack([inputs, outputs])
    if centre != NO_CENTRE:  # from here on, it is each output that has one pair at most
        pairs[:, centre:] = torch.stack([table[centre:], inputs[centre:]])
    missing = (pairs < 0).any(0)
    order = torch.where(missing, len(firsts), pairs[0]).argsort(dim=1, stable=True)
    pairs = pairs.masked_fill(missing, -1).gather(2, order.expand_as(pairs))
    counts = (~missing).sum(1, dtype=torch.int32)
    if centre != NO_CENTRE and 2 * centre + 1 == len(table):
        pairs[:, centre + 1 :] = pairs[:, :centre].flip(0, 1)
        counts[centre:] = 0
    return pairs, counts


def table_of(pairs: Tensor, counts: Tensor, inputs: int, outputs: int, subm: bool) -> tuple[Tensor, Repeats | None]:
    """The table of pairs that a client supplies, and may have pruned. It waits for a GPU, to check them.

    If some output has several inputs through one tap, the table has the first, and the `Repeats` have all.
    """
    if pairs.dim() != 3 or pairs.shape[0] != 2 or counts.shape != pairs.shape[1:2]:
        raise ValueError(
            "indice_pairs must have shape (2, taps, n) and indice_pair_num (taps,), "
            f"got {tuple(pairs.shape)} and {tuple(counts.shape)}"
        )
    if subm and inputs != outputs:
        raise ValueError(f"a submanifold layer has an output for each of its {inputs} inputs, got {outputs} outputs")
    centre = len(counts) // 2
    mirrored = _is_mirrored(subm, len(counts))
    if mirrored:
        counts = torch.cat([counts[:centre], counts.new_zeros(1), counts[:centre].flip(0)])
    counted = torch.arange(pairs.shape[2], device=pairs.device) < counts.to(pairs.device)[:, None]
    present = counted & (pairs >= 0).all(0)
    if (present & ((pairs[0] >= inputs) | (pairs[1] >= outputs))).any():
        raise ValueError(f"indice_pairs names a row past the {inputs} inputs or the {outputs} outputs")
    table = _scattered(pairs[0], pairs[1], present, outputs)
    is_whole = bool((table >= 0).sum() == present.sum())
    if mirrored:
        table[centre] = torch.arange(outputs, device=table.device)
    return table, None if is_whole else _repeats(table, pairs, present, inputs)


def _repeats(table: Tensor, pairs: Tensor, present: Tensor, inputs: int) -> Repeats:
    """Each entry of the table that stands for several pairs gets an appended row."""
    taps = torch.arange(len(table), device=table.device)[:, None]
    entries = (taps * table.shape[1] + pairs[1])[present]
    is_shared = entries.bincount()[entries] > 1
    shared, groups = entries[is_shared].unique(return_inverse=True)
    appended = torch.arange(inputs, inputs + len(shared), dtype=torch.int32, device=table.device)
    renamed = table.flatten().index_put((shared,), appended).view_as(table)
    return Repeats(pairs[0][present][is_shared].long(), groups, len(shared), Rulebook(renamed))
