"""All the code that opens sparse tensors which the first release pickled.

Pickles name classes by module path, so two aliases stay where those pickles look: `sites.Sites`, which is now
`Placement`, and `geometry.Geometry`, which is now in `oddconv.ops.sites`.
"""

from typing import Any

from oddconv.ops.sites import Sites


def is_layer_record(state: dict[str, Any]) -> bool:
    """Whether a pickled `IndiceData` is what is now a `LayerRecord`."""
    return "geometry" in state


def placement_state(state: dict[str, Any]) -> dict[str, Any]:
    """A `Placement`'s attributes. The first release kept bare coordinates, and rulebooks that are now built again."""
    if "sites" in state:
        return state
    sites = Sites(state["coords"], (state["batch"], *state["size"]))
    return {"sites": sites, "indices": state["indices"], "batch": state["batch"], "size": state["size"]}
