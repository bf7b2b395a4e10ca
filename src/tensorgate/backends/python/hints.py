"""What an annotation says. pandas, Pillow and pydantic count only once a user's code has imported them."""

import ast
import dataclasses
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec
import numpy as np


class Field(NamedTuple):
    hint: Any
    required: bool


def plain(hint: Any) -> Any:
    """The annotation that a `type` statement stands for."""
    while hasattr(alias := get_origin(hint) or hint, "__value__"):
        hint = alias.__value__ if alias is hint else alias.__value__[get_args(hint)]
    return hint


def without_none(hint: Any) -> Any:
    hint = plain(hint)
    others = [option for option in get_args(hint) if option is not NoneType]
    return others[0] if get_origin(hint) in (Union, UnionType) and len(others) == 1 else hint


def bare(hint: Any) -> Any:
    """Without the notes of `Annotated`."""
    hint = plain(hint)
    return bare(get_args(hint)[0]) if get_origin(hint) is Annotated else hint


def item_of(hint: Any) -> Any:
    """What a list holds, or None for anything else."""
    hint = bare(hint)
    return get_args(hint)[0] if get_origin(hint) is list and get_args(hint) else None


def extends(hint: Any, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and inspect.isclass(hint) and not get_origin(hint) and issubclass(hint, base)


def is_picture(hint: Any) -> bool:
    """`Image` is the module after `from PIL import Image`, and is often written for its class."""
    hint = bare(hint)
    return extends(hint, "PIL.Image", "Image") or (inspect.ismodule(hint) and hint.__name__ == "PIL.Image")


def is_frame(hint: Any) -> bool:
    return extends(bare(hint), "pandas", "DataFrame")


def is_any_array(hint: Any) -> bool:
    """An array that names no type for its elements, or a pandas Series."""
    hint = plain(hint)
    if (get_origin(hint) or hint) is np.ndarray:
        element = get_args(get_args(hint)[-1]) if get_args(hint) else ()
        return not (element and inspect.isclass(element[0]) and element[0] is not Any)
    return extends(hint, "pandas", "Series")


def is_pydantic_model(hint: Any) -> bool:
    return extends(hint, "pydantic", "BaseModel")


def fields_of(hint: Any, *, sent: bool = False) -> dict[str, Field] | None:
    """A record's fields by their names in JSON, in a request or in what is `sent` back. None for no record.

    A record is a dataclass, a TypedDict, a NamedTuple, a msgspec Struct or a pydantic model.
    """
    hint = bare(hint)
    if not inspect.isclass(hint) or get_origin(hint):
        return None
    if hasattr(hint, "__pydantic_fields__"):
        return _pydantic_fields(hint, sent)
    if issubclass(hint, msgspec.Struct):
        return {each.encode_name: Field(each.type, each.required) for each in msgspec.structs.fields(hint)}
    if not (dataclasses.is_dataclass(hint) or issubclass(hint, tuple | dict)):
        return None
    hints = get_type_hints(hint, include_extras=True)
    if dataclasses.is_dataclass(hint):
        return {
            each.name: Field(hints[each.name], each.default is each.default_factory is dataclasses.MISSING)
            for each in dataclasses.fields(hint)
            if sent or each.init
        }
    optional = getattr(hint, "__optional_keys__", None) or getattr(hint, "_field_defaults", ())
    return {
        name: Field(get_args(each)[0], get_origin(each) is Required)
        if get_origin(each) in (Required, NotRequired)
        else Field(each, name not in optional)
        for name, each in hints.items()
    } or None


def may_be_object(hint: Any) -> bool:
    """Whether its JSON may be an object."""
    kind = bare(hint)
    if get_origin(kind) in (Union, UnionType):
        return any(map(may_be_object, get_args(kind)))
    if getattr(kind, "__pydantic_root_model__", False):
        return may_be_object(kind.model_fields["root"].annotation)
    origin = get_origin(kind) or kind
    is_open = kind in (Any, object) or (inspect.isclass(origin) and issubclass(origin, Mapping))
    return is_open or is_pydantic_model(kind) or fields_of(origin) is not None


def _pydantic_fields(model: Any, sent: bool) -> dict[str, Field] | None:
    """None where the fields do not show the form of the JSON."""
    own, hooks = model.__pydantic_fields__, model.__pydantic_decorators__
    if getattr(model, "__pydantic_root_model__", False):
        return None
    if not sent:
        names = [each.validation_alias or name for name, each in own.items()]
        fields = [Field(each.annotation, each.is_required()) for each in own.values()]
        return dict(zip(names, fields, strict=True)) if all(isinstance(name, str) for name in names) else None
    if hooks.field_serializers or hooks.model_serializers:
        return None
    return {
        each.serialization_alias or name: Field(each.annotation, True)
        for name, each in own.items()
        if not each.exclude
    } | {
        each.info.alias or name: Field(
            each.info.return_type if inspect.isclass(each.info.return_type) else Any, True
        )
        for name, each in hooks.computed_fields.items()
    }


def parts_of(hint: Any, seen: list[Any] | None = None) -> Iterator[Any]:
    """An annotation and everything in it: its arguments and notes, and the fields of its records."""
    seen, hint = [] if seen is None else seen, plain(hint)
    if not any(hint is each for each in seen):
        seen.append(hint)
        yield hint
        for part in (*get_args(hint), *(each.hint for each in (fields_of(hint) or {}).values())):
            yield from parts_of(part, seen)


def needs_pydantic(hint: Any) -> bool:
    """Whether any part of it has rules that only pydantic applies."""
    return any(
        hasattr(part, "__get_pydantic_core_schema__")
        or hasattr(part, "__pydantic_validator__")
        or (part if inspect.isclass(part) else type(part)).__module__.startswith(
            ("pydantic", "annotated_types")
        )
        for part in parts_of(hint)
    )


def written_keys(function: Callable[..., Any]) -> list[str]:
    """The keys of the dict displays that a function returns or yields. Empty unless they all agree."""
    with suppress(OSError, SyntaxError, TypeError):
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        found = [_keys(result) for result in _results(definition)]
        if found and found[0] and all(set(keys) == set(found[0]) for keys in found):
            return found[0]
    return []


def _results(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return | ast.Yield | ast.YieldFrom) and child.value:
            yield child.value
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from _results(child)


def _keys(result: ast.expr) -> list[str]:
    written = result.keys if isinstance(result, ast.Dict) else []
    keys = [key.value for key in written if isinstance(key, ast.Constant) and isinstance(key.value, str)]
    return keys if len(keys) == len(written) else []
