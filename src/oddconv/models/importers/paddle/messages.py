"""The protobuf messages of Paddle's files, with only the fields that we read.

Text is declared as bytes and enums as integers, so that the parser neither rejects nor drops an odd value.
"""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

# Each field is "name number type"; a star marks a repeated one.
_MESSAGES = {
    "Program": ["blocks 1 Block*", "version 4 Version"],
    "Version": ["number 1 int64"],
    "Block": ["vars 3 Var*", "ops 4 Op*"],
    "Var": ["name 1 bytes", "type 2 VarType", "persistable 3 bool"],
    "VarType": ["kind 1 int32", "dense 3 Holder", "array 4 Holder"],
    "Holder": ["tensor 1 TensorDesc"],
    "TensorDesc": ["dtype 1 int32", "dims 2 int64*"],
    "Op": ["inputs 1 Slot*", "outputs 2 Slot*", "type 3 bytes", "attrs 4 Attr*"],
    "Slot": ["name 1 bytes", "variables 2 bytes*"],
    "Scalar": ["kind 1 int32", "bool 2 bool", "long 3 int64", "double 4 double"],
    "Attr": [
        *("name 1 bytes", "kind 2 int32", "int 3 int32", "float 4 float", "string 5 bytes", "ints 6 int32*"),
        *("floats 7 float*", "strings 8 bytes*", "bool 10 bool", "bools 11 bool*", "block 12 int32", "long 13 int64"),
        *("blocks 14 int32*", "longs 15 int64*", "doubles 16 double*", "var 17 bytes", "vars 18 bytes*"),
        *("double 19 double", "scalar 20 Scalar", "scalars 21 Scalar*"),
    ],
}


@functools.cache
def _pool() -> descriptor_pool.DescriptorPool:
    proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, spelling in map(str.split, fields):
            kind = spelling.rstrip("*")
            label = proto.LABEL_OPTIONAL if kind == spelling else proto.LABEL_REPEATED
            field = message.field.add(name=name, number=int(number), label=label)
            if kind in _MESSAGES:
                field.type = proto.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = proto.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def parse(message_name: str, data: bytes) -> Any:
    """Decode `data` as the message of that name in `_MESSAGES`."""
    try:
        return message_factory.GetMessageClass(_pool().FindMessageTypeByName(message_name)).FromString(data)
    except DecodeError as error:
        raise ValueError("its protobuf data is truncated or damaged") from error
