"""Reads a protobuf request without parsing its records: to count them, or to rescue the good ones.

One string of invalid UTF-8, or one bad record, spoils a whole request for the usual parser.
"""

from functools import cache
from itertools import accumulate
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

_RECORDS = ("spans", "log_records")
_Field = descriptor_pb2.FieldDescriptorProto


def salvage(body: bytes, request_type: Any) -> tuple[Any, int]:
    """The request, and how many of its records were beyond repair. Raises DecodeError."""
    request = request_type()
    return request, _copy(_lenient(request.DESCRIPTOR).FromString(body), request)


def has_more_records(body: bytes, request_type: Any, limit: float) -> bool:
    """An empty resource or scope counts as one. Bytes that are no request hold none."""
    try:
        groups = _lenient(request_type.DESCRIPTOR).FromString(body).resource_spans
    except DecodeError:
        return False
    scopes = (scope for group in groups for scope in group.scope_spans or [None])
    sizes = (len(scope.spans) or 1 if scope else 1 for scope in scopes)
    return any(total > limit for total in accumulate(sizes))


def _copy(source: Any, target: Any) -> int:
    lost = 0
    for field, value in source.ListFields():
        real = target.DESCRIPTOR.fields_by_name[field.name]
        place = getattr(target, field.name)
        repeated = hasattr(place, "append")
        for item in value if repeated else [value]:
            if field.name in _RECORDS:
                try:
                    item = _lenient(real.message_type).FromString(item)
                except DecodeError:
                    lost += 1
                    continue
            if real.message_type:
                inner = place.add() if repeated else place
                inner.SetInParent()
                lost += _copy(item, inner)
                continue
            item = item.decode(errors="replace") if real.type == _Field.TYPE_STRING else item
            if repeated:
                place.append(item)
            else:
                setattr(target, field.name, item)
    return lost


@cache
def _lenient(message: Any) -> Any:
    """The same message with bytes for its strings and its records, which no parser looks into."""
    pool = descriptor_pool.DescriptorPool()
    _add_file(pool, message.file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(message.full_name))


def _add_file(pool: Any, file: Any) -> None:
    for dependency in file.dependencies:
        _add_file(pool, dependency)
    copy = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
    messages = [*copy.message_type, *(n for m in copy.message_type for n in m.nested_type)]
    for field in (field for message in messages for field in message.field):
        if field.type == _Field.TYPE_STRING or field.name in _RECORDS:
            field.type = _Field.TYPE_BYTES
            field.ClearField("type_name")
    pool.Add(copy)
