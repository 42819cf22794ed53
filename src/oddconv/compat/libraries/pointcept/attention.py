"""The steps of attention among neighbours that `pointops` exports, in plain PyTorch. Half types give float32."""

import torch
from torch import Tensor

from oddconv.base.checks import expect_shape
from oddconv.compat.buffers import check_axes, check_integers
from oddconv.compat.libraries.pointcept.groups import grouping2, promoted

__all__ = ["aggregation", "attention_fusion_step", "attention_relation_step", "subtraction"]


def subtraction(input1: Tensor, input2: Tensor, idx: Tensor) -> Tensor:
    """Each row of `input1` [n, C] minus its neighbours `idx` [n, k] in `input2`: [n, k, C]."""
    neighbours = grouping2(input2, idx)
    expect_shape("input1", input1.shape, (len(idx), input2.shape[1]), "the rows of idx and the channels of input2")
    return promoted(input1)[:, None] - neighbours


def aggregation(input: Tensor, position: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    """The weighted sum [n, C] of the neighbours `idx` [n, k] in `input`, each plus its `position` [n, k, C].

    Channel c takes column c mod W of `weight` [n, k, W].
    """
    neighbours = grouping2(input, idx)
    expect_shape("position", position.shape, neighbours.shape, "that of idx, and the channels of input")
    expect_shape("weight", weight.shape, (*idx.shape, weight.shape[-1]), "that of idx, and any channels")
    columns = torch.arange(input.shape[1], device=weight.device) % weight.shape[2]
    return ((neighbours + promoted(position)) * promoted(weight)[..., columns]).sum(1)


def _check_pairs(name: str, features: Tensor, index_target: Tensor, index_refer: Tensor) -> None:
    check_axes(name, features, "N, G, C")
    check_integers(index_target=index_target, index_refer=index_refer)
    check_axes("index_target", index_target, "M")
    expect_shape("index_refer", index_refer.shape, index_target.shape, "that of index_target")


def attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """The products [m, G] of m pairs of rows of `query` and `key` [n, G, C], with channels weighted by `weight` [C].

    As in the original, `weight` gets no gradient.
    """
    _check_pairs("query", query, index_target, index_refer)
    expect_shape("key", key.shape, (len(key), *query.shape[1:]), "the groups and channels of query")
    expect_shape("weight", weight.shape, query.shape[2:], "the channels of query")
    products = promoted(query).index_select(0, index_target) * promoted(key).index_select(0, index_refer)
    return (products * promoted(weight.detach())).sum(2)


def attention_fusion_step(weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor) -> Tensor:
    """[n, G, C], where each of m pairs adds a row of `value` [n, G, C], times its `weight` [m, G], to its target."""
    _check_pairs("value", value, index_target, index_refer)
    expect_shape("weight", weight.shape, (len(index_target), value.shape[1]), "the pairs, and the groups of value")
    terms = promoted(weight)[..., None] * promoted(value).index_select(0, index_refer)
    return terms.new_zeros(value.shape).index_add(0, index_target, terms)
