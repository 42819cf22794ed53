"""The files that a model is read from."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from oddconv.models.importers.reading import MAX_BYTES, locate


def model_files(path: Path) -> list[Path]:
    """A model's file, then those that hold its weights. What is missing or damaged is left for loading to report."""
    model = locate(path)
    if not os.path.isfile(model):
        return []
    if model.suffix.lower() in (".pdmodel", ".json"):
        weights = [model.with_suffix(".pdiparams")]
    else:
        weights = [model.parent / location for location in sorted(set(_locations(_parsed(model))))]
    return [model, *filter(os.path.isfile, weights)]


def _parsed(path: Path) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(path.read_bytes() if path.stat().st_size <= MAX_BYTES else b"")
    except DecodeError:
        return onnx.ModelProto()


def _locations(message: Message) -> Iterator[str]:
    """The side file of each tensor that has one, be it an initialiser or an attribute, at any depth."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (str(entry.value) for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _locations(child)
