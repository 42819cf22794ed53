"""A rulebook's table [taps, outputs] in spconv's other forms, and back. -1 marks what is missing in all of them.

spconv's native form is `pairs` [2, taps, inputs], each tap's input rows and then its output rows, with `counts` [taps].
A submanifold layer counts only the taps before the centre: the centre is the identity, and the rest mirror those.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _is_mirrored(subm: bool, taps: int) -> bool:
    return subm and taps % 2 == 1


def _scattered(sources: Tensor, targets: Tensor, present: Tensor, rows: int) -> Tensor:
    """The table [taps, rows] that has each present source at its target."""
    table = sources.new_full((sources.shape[0], rows + 1), -1, dtype=torch.int32)
    return table.scatter_(1, torch.where(present, targets, rows).long(), sources.int())[:, :rows].contiguous()


def reverse(table: Tensor, inputs: int) -> Tensor:
    """[taps, inputs]: the output row that reads each input row."""
    outputs = torch.arange(table.shape[1], device=table.device).expand_as(table)
    return _scattered(outputs, table, table >= 0, inputs)


def counts_of(table: Tensor, subm: bool) -> Tensor:
    counts = (table >= 0).sum(1, dtype=torch.int32)
    if _is_mirrored(subm, len(table)):
        counts[len(table) // 2 :] = 0
    return counts


def pairs_of(table: Tensor, inputs: int, subm: bool) -> Tensor:
    """In the order of spconv's CPU build: by input row, and mirrored taps as the taps that they mirror."""
    sources, targets = torch.where(table < 0, inputs, table).sort(dim=1, stable=True)
    pairs = torch.where(sources < inputs, torch.stack([sources, targets.int()]), -1)
    pairs = functional.pad(pairs, (0, max(inputs - table.shape[1], 0)), value=-1)[..., :inputs].contiguous()
    if _is_mirrored(subm, len(table)):
        centre = len(table) // 2
        pairs[:, centre + 1 :] = pairs[:, :centre].flip(0, 1)
    return pairs


def table_of(pairs: Tensor, counts: Tensor, inputs: int, outputs: int, subm: bool) -> Tensor:
    """The table of pairs that a client supplies, and may have pruned. It waits for a GPU, to check them."""
    if pairs.dim() != 3 or pairs.shape[0] != 2 or counts.shape != pairs.shape[1:2]:
        raise ValueError(
            "indice_pairs must have shape (2, taps, n) and indice_pair_num (taps,), "
            f"got {tuple(pairs.shape)} and {tuple(counts.shape)}"
        )
    if subm and inputs != outputs:
        raise ValueError(f"a submanifold layer has an output for each of its {inputs} inputs, got {outputs} outputs")
    centre, mirrored = len(counts) // 2, _is_mirrored(subm, len(counts))
    if mirrored:
        counts = torch.cat([counts[:centre], counts.new_zeros(1), counts[:centre].flip(0)])
    counted = torch.arange(pairs.shape[2], device=pairs.device) < counts.to(pairs.device)[:, None]
    present = counted & (pairs >= 0).all(0)
    if (present & ((pairs[0] >= inputs) | (pairs[1] >= outputs))).any():
        raise ValueError(f"indice_pairs names a row past the {inputs} inputs or the {outputs} outputs")
    table = _scattered(pairs[0], pairs[1], present, outputs)
    if (table >= 0).sum() != present.sum():
        raise ValueError("indice_pairs gives one output several inputs through one tap; remove the duplicate sites")
    if mirrored:
        table[centre] = torch.arange(outputs, device=table.device)
    return table
