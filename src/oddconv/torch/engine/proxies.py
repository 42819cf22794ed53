"""Calls that `torch.fx` records whole, since their checks cannot look into a proxy."""

from collections.abc import Callable, Mapping

from torch.fx import Proxy


def node_for(target: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]) -> Proxy | None:
    """The graph's node for this call, or None if no argument is a proxy."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Proxy):
            return value.tracer.create_proxy("call_function", target, args, dict(kwargs))
    return None
