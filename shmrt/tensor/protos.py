"""TensorFlow's protobuf messages for shapes and tensor metadata, and the means to define more.

They live in a descriptor pool of their own, so they never clash with TensorFlow's in one process.
"""

from types import SimpleNamespace
from typing import Any

from shmrt.errors import CorruptDataError
from shmrt.extras import require

_descriptors = require("google.protobuf.descriptor_pb2", extra="snapshot")
_factory = require("google.protobuf.message_factory", extra="snapshot")
_pool = require("google.protobuf.descriptor_pool", extra="snapshot").DescriptorPool()

DecodeError: type[Exception] = require("google.protobuf.message", extra="snapshot").DecodeError


def define(file_name: str, messages: dict[str, list[str]], imports: tuple[str, ...] = ()) -> Any:
    """The classes of proto3 `messages`, as attributes. A field reads `[repeated|oneof] type name = number`."""
    file = _descriptors.FileDescriptorProto(name=file_name, package="shmrt", syntax="proto3", dependency=imports)
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for declaration in fields:
            *label, kind, name, _, number = declaration.split()
            field = message.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if label == ["repeated"] else field.LABEL_OPTIONAL
            if label == ["oneof"]:
                field.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name="kind")
            if kind.islower():
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = field.TYPE_MESSAGE, f".shmrt.{kind}"
    defined = _pool.AddSerializedFile(file.SerializeToString()).message_types_by_name
    return SimpleNamespace(**{name: _factory.GetMessageClass(defined[name]) for name in messages})


shapes = define(
    "shape.proto",
    {
        "Dim": ["int64 size = 1"],
        "TensorShape": ["repeated Dim dim = 2", "bool unknown_rank = 3"],
        "TensorMetadata": ["TensorShape tensor_shape = 2", "int64 tensor_size_bytes = 3"],
    },
)


def parse(message: Any, data: bytes) -> Any:
    try:
        return message.FromString(data)
    except DecodeError as error:
        raise CorruptDataError(f"the bytes are not a valid {message.DESCRIPTOR.name} message") from error


def write_shape(message: Any, shape: tuple[int | None, ...] | None) -> None:
    """Fill in a `TensorShape`. None stands for an unknown size or rank."""
    message.unknown_rank = shape is None  # setting any field marks the message as present, as a scalar's must be
    for size in shape or ():
        message.dim.add(size=-1 if size is None else size)


def read_shape(message: Any) -> tuple[int | None, ...] | None:
    return None if message.unknown_rank else tuple(None if dim.size == -1 else dim.size for dim in message.dim)
