"""What `spconv.constants` starts with. Clients assign to the served module, where the GPU kernels look on each call."""

SPCONV_ALLOW_TF32 = False
