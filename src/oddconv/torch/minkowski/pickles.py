"""All the code that opens Minkowski tensors which earlier releases pickled."""

from typing import Any

from torch import Tensor

from oddconv.torch.minkowski.lineage import Lineage


def unwrapped_features(features: Tensor) -> Tensor:
    """The second release kept a tensor's features in a wrapper, `features.Features`."""
    return features


def store_state(state: dict[str, Any]) -> dict[str, Any]:
    """A `Store`'s attributes. Where no lineage was kept, each set is a cloud, whose sites show how it is related."""
    state = {"_lineages": {}, "_given": set(), **state}
    for name in state["sets"].keys() - state["_lineages"].keys():
        lineage = state["_lineages"][name] = Lineage.of_cloud(name[1])
        lineage.add(name)
    return state
