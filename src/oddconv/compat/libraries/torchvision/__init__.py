"""torchvision: `torchvision.ops.deform_conv2d`, and through it `DeformConv2d`. The rest of the library is untouched.

The numbers are torchvision's, but for the order of sums and these: half types are summed in float32, an infinite or NaN
offset samples 0, and autocast leaves the input's dtype as it is. `docs/migrating.md` has the whole list.
"""

from oddconv.compat.module import Made, Module

MODULES = {"torchvision.ops": Module(Made.NEVER, patch=f"{__name__}.patches:patch_ops")}
