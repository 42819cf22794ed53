"""The name under which a manager holds a set of sites."""

from collections.abc import Sequence
from typing import TypeAlias

from oddconv.base.checks import Shape

Name: TypeAlias = tuple[Shape, str]  # the tensor stride and a label


class CoordinateMapKey:
    """`CoordinateMapKey(tensor_stride, label)`, or `CoordinateMapKey(columns)` for one that is set later."""

    def __init__(self, tensor_stride: Sequence[int] | int, string_id: str = "") -> None:
        self._name: Name | None = None
        if isinstance(tensor_stride, int):
            self._columns = tensor_stride
        else:
            self.set_key(tensor_stride, string_id)

    def set_key(self, tensor_stride: Sequence[int] | tuple[Sequence[int], str], string_id: str = "") -> None:
        """It also takes what `get_key` gives."""
        stride, label = tensor_stride if isinstance(tensor_stride[-1], str) else (tensor_stride, string_id)
        self._name = tuple(map(int, stride)), str(label)  # type: ignore[arg-type]
        self._columns = 1 + len(self._name[0])

    @property
    def name(self) -> Name:
        if self._name is None:
            raise ValueError("this CoordinateMapKey is not set yet; take the key of a tensor or of insert_and_map")
        return self._name

    def is_key_set(self) -> bool:
        return self._name is not None

    def get_coordinate_size(self) -> int:
        return self._columns

    def get_tensor_stride(self) -> list[int]:
        return list(self.name[0])

    def get_key(self) -> tuple[list[int], str]:
        return self.get_tensor_stride(), self.name[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self._name is not None and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        stride, label = self._name or ((), "")
        return f"coordinate map key:{list(stride)}{':' if label else ''}{label}"
