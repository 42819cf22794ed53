"""The deformable attention of Deformable DETR and Grounding DINO.

Their compiled modules are served where they are absent. Grounding DINO's path for CPU tensors is always patched.

The numbers are the originals', but for the order of sums, and the location's gradient at exactly one pixel outside:
that is the slope, as with `grid_sample`, where the CUDA kernel gives 0. The levels must lie one after another.
"""

from oddconv.compat.module import Made, Module

_EXTENSION = Module(Made.IF_ABSENT, [f"{__name__}.extension"], compiled=True)

MODULES = {
    "MultiScaleDeformableAttention": _EXTENSION,
    "groundingdino._C": _EXTENSION,
    "groundingdino.models.GroundingDINO.ms_deform_attn": Module(
        Made.NEVER, patch=f"{__name__}.patches:patch_attention"
    ),
}
