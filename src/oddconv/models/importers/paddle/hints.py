"""The attributes that any op may carry, and that are known to change no result."""

from collections.abc import Collection, Mapping

# They describe the source code, concern training, or choose a device or a library.
_AT_ANY_VALUE = frozenset(
    (
        *("op_callstack", "op_device", "op_namescope", "op_role", "op_role_var", "name", "struct_name"),
        *("stop_gradient", "is_test", "use_addto", "with_quant_attr", "place", "place_type", "force_cpu"),
        *("use_cudnn", "use_mkldnn", "use_onednn", "exhaustive_search", "workspace_size_MB"),
        *("fuse_alpha", "fuse_beta", "fuse_brelu_threshold"),  # of fused activations, which are refused
        *("x_data_format", "y_data_format"),  # which Paddle no longer reads
    )
)

# Paddle's optimiser fuses and quantises by setting these. An export holds them switched off.
_WHEN_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("fuse_relu", "fuse_brelu", "fuse_with_relu", "fuse_relu_before_depthwise_conv"), (False,)),
    **dict.fromkeys(("fuse_residual_connection", "use_quantizer", "force_fp32_output"), (False,)),
    "fuse_activation": ("",),
    **{f"fused_{step}_{slot}": ([],) for step in ("reshape", "transpose") for slot in ("X", "Y", "Out")},
    **{f"Scale_{slot}": (1, [1]) for slot in ("in", "in_eltwise", "out", "weights", "x", "y")},
    **dict.fromkeys(("mkldnn_data_type", "onednn_data_type"), ("float32", "")),
}


def refuse_unknown(attrs: Mapping[str, object], known: Collection[str], of: str = "") -> None:
    """Raise for the first attribute that is neither `known` nor without effect. `of` names the op."""
    for name, value in attrs.items():
        if name not in known and name not in _AT_ANY_VALUE and value not in _WHEN_OFF.get(name, ()):
            raise ValueError(f"{name}={value!r:.60}{of and f' of {of}'} is not supported")
