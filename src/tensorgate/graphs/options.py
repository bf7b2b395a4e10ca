"""Lets protobuf's text format read options that a calculator declares as a msgspec Struct."""

from collections.abc import Iterable
from typing import Any

import msgspec
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from msgspec import Struct, inspect

from tensorgate.config.files import prefixed

PACKAGE = "mediapipe"
_FIRST_EXTENSION = 1000
_Field = FieldDescriptorProto
_SCALARS: dict[type[inspect.Type], Any] = {
    inspect.BoolType: _Field.TYPE_BOOL,
    inspect.IntType: _Field.TYPE_INT64,
    inspect.FloatType: _Field.TYPE_DOUBLE,
    inspect.StrType: _Field.TYPE_STRING,
    inspect.BytesType: _Field.TYPE_BYTES,
}


def describe(kinds: Iterable[type[Struct]]) -> FileDescriptorProto:
    """A message for each Struct, which serves in `node_options` and, as `NAME.ext`, in `options`."""
    file = FileDescriptorProto(name="options.proto", package=PACKAGE, dependency=["graph.proto"])
    for number, kind in enumerate(kinds, _FIRST_EXTENSION):
        message = file.message_type.add(name=kind.__name__)
        _add_fields(message, inspect.type_info(kind))
        message.extension.add(
            name="ext",
            number=number,
            label=_Field.LABEL_OPTIONAL,
            type=_Field.TYPE_MESSAGE,
            type_name=f".{PACKAGE}.{kind.__name__}",
            extendee=f".{PACKAGE}.CalculatorOptions",
        )
    return file


def read(kind: type[Struct], node: Any) -> Struct:
    """The options of a parsed `node` message. The older `options` field wins, as in MediaPipe."""
    descriptor = node.DESCRIPTOR.file.pool.FindMessageTypeByName(f"{PACKAGE}.{kind.__name__}")
    message = message_factory.GetMessageClass(descriptor)()
    if node.options.HasExtension(extension := descriptor.extensions_by_name["ext"]):
        message = node.options.Extensions[extension]
    elif packed := next((each for each in node.node_options if each.Is(descriptor)), None):
        packed.Unpack(message)
    values = json_format.MessageToDict(message, preserving_proto_field_name=True, use_integers_for_enums=True)
    with prefixed(f"{kind.__name__}", msgspec.ValidationError):
        return msgspec.convert(values, kind, strict=False)  # since 64-bit integers come as text


def _add_fields(message: DescriptorProto, struct: Any) -> None:
    for field in struct.fields:
        _add_field(message, field.encode_name, field.type)


def _add_field(message: DescriptorProto, name: str, kind: inspect.Type) -> None:
    field = message.field.add(name=name, number=len(message.field) + 1, label=_Field.LABEL_OPTIONAL)
    if isinstance(kind, inspect.UnionType):
        [kind] = (each for each in kind.types if not isinstance(each, inspect.NoneType))
    if isinstance(kind, inspect.ListType):
        field.label, kind = _Field.LABEL_REPEATED, kind.item_type
    if type(kind) in _SCALARS:
        field.type = _SCALARS[type(kind)]
        return
    # protobuf dictates this name for a map's entries. An enum is wrapped too, to give its values a scope.
    nested = message.nested_type.add(name=f"{''.join(map(str.capitalize, name.split('_')))}Entry")
    field.type, field.type_name = _Field.TYPE_MESSAGE, nested.name
    match kind:
        case inspect.StructType():
            _add_fields(nested, kind)
        case inspect.DictType():
            field.label, nested.options.map_entry = _Field.LABEL_REPEATED, True
            _add_field(nested, "key", kind.key_type)
            _add_field(nested, "value", kind.value_type)
        case inspect.EnumType():
            values = nested.enum_type.add(name=kind.cls.__name__).value
            for member in kind.cls:
                values.add(name=member.name, number=member.value)
            field.type, field.type_name = _Field.TYPE_ENUM, f"{nested.name}.{kind.cls.__name__}"
        case _:
            raise TypeError(f"option {name!r} has a type that a graph cannot spell: {kind}")
