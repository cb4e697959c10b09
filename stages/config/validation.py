"""Turns the settings classes into pydantic types, which validate params.yaml and give its JSON Schema.

`explain` then puts pydantic's errors into the words of params.yaml.
"""

import dataclasses
import functools
import operator
import re
import types
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    create_model,
)
from pydantic_core import ErrorDetails
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from stages.lib.declare.errors import suggest
from stages.lib.declare.plugins import task_names
from stages.lib.declare.settings import (
    After,
    Before,
    Expecting,
    Key,
    KeyProblem,
    Limits,
    Section,
    default_of,
    fields_of,
    is_section,
    key_of,
    shown,
)
from stages.lib.declare.task import Task, task_class

STRICT = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)
SECTIONS: dict[str, type[Section]] = {}
"""The class behind each definition of the JSON Schema."""
_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a mapping (write {} for an empty one)",
    "float_type": "a number",
    "int_type": "a whole number",
    "list_type": "a list, such as [a, b]",
    "model_type": "a mapping (write {} for an empty one)",
    "string_type": "text (put it in quotes)",
}


def validating(annotation: Any) -> Any:
    """The same type, in a form that pydantic checks. A settings class validates to an instance of itself."""
    if annotation is Task:
        options = _union([_task_type(name) for name in task_names()])
        return Annotated[Any, PlainValidator(_validate_task, json_schema_input_type=options)]
    if is_section(annotation):
        return _section_type(annotation)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return Annotated[(validating(arguments[0]), *map(_constraint, arguments[1:]))]
    if origin in (Union, types.UnionType):
        return _union([validating(argument) for argument in arguments])
    if origin in (list, dict):
        return types.GenericAlias(origin, tuple(map(validating, arguments)))
    return annotation


def _union(options: list[Any]) -> Any:
    return functools.reduce(operator.or_, options)


@functools.cache
def _section_type(section: type[Section], task_type: str | None = None) -> Any:
    hints, fields = get_type_hints(section, include_extras=True), {}
    for name, field in fields_of(section).items():
        default: Any = ... if (value := default_of(field)) is dataclasses.MISSING else value
        is_task = hints[name] is Task
        default = {} if is_task else default
        fields[name] = (
            validating(hints[name]),
            Field(default, alias=key_of(name), validate_default=is_task),
        )
    if task_type:
        fields["type"] = Literal[task_type], Field(task_type if task_class(task_type).is_default else ...)

    def instance(checked: BaseModel) -> Section:
        made = section(**dict(checked))
        made.validate()
        return made

    # Two folders may use the same name for a class.
    title = section.__name__ if section.__name__ not in SECTIONS else f"{section.__module__}.{section.__name__}"
    SECTIONS[title := title.replace(".", "_")] = section
    model = create_model(title, __config__=STRICT, **fields)  # type: ignore[call-overload]
    return Annotated[model, AfterValidator(instance)]


def _constraint(marker: object) -> Any:
    if isinstance(marker, Limits):
        return Field(**{key: value for key, value in vars(marker).items() if value is not None})
    if isinstance(marker, Before):
        return BeforeValidator(marker.function)
    if isinstance(marker, After):
        return AfterValidator(marker.function)
    assert isinstance(marker, Expecting)

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {marker.description}, not {shown(value)}.") from None

    return WrapValidator(validate)


def _validate_task(values: Any) -> Task:
    """`type` chooses the class. A key of another type of task is let through only at its default."""
    if not isinstance(values, dict):
        raise ValueError(f"expected a mapping (write {{}} for an empty one), not {shown(values)}.")
    classes = {name: task_class(name) for name in task_names()}
    name = values.get("type", next(name for name, task in classes.items() if task.is_default))
    if not isinstance(name, str) or name not in classes:
        raise KeyProblem(
            "type", f"expected one of {', '.join(classes)}, not {shown(name)}.{suggest(str(name), classes)}"
        )
    own = fields_of(classes[name])
    for key in (key for key in values if key not in own):
        owners = {other: fields_of(task)[key] for other, task in classes.items() if key in fields_of(task)}
        if not owners:
            raise KeyProblem(key, "unknown key." + (suggest(key, own) or f" The keys here are {', '.join(own)}."))
        if all(values[key] != default_of(field) for field in owners.values()):
            where = " or ".join(f"`type: {other}`" for other in owners)
            raise KeyProblem(key, f"this applies only to {where}. Set that, or remove this key.")
    return _task_adapter(name).validate_python({key: value for key, value in values.items() if key in own})


def _task_type(name: str) -> Any:
    section: Any = task_class(name)
    return _section_type(section, name)


@functools.cache
def _task_adapter(name: str) -> TypeAdapter[Task]:
    return TypeAdapter(_task_type(name))


def explain(error: ValidationError, root: type[BaseModel]) -> Iterator[tuple[Key, str]]:
    details = error.errors()
    unknown = [detail["loc"] for detail in details if detail["type"] == "extra_forbidden"]
    for detail in details:
        key = tuple(part for part in detail["loc"] if part != "[key]")
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, KeyProblem):
            yield (*key, *cause.key), str(cause)
        elif detail["type"] == "extra_forbidden":
            known = _keys_at(root, key[:-1])
            yield key, "unknown key." + (suggest(str(key[-1]), known) or f" The keys here are {', '.join(known)}.")
        elif detail["type"] != "missing":
            yield key, str(cause) if cause else _describe(detail)
        elif not any(other[:-1] == key[:-1] and suggest(str(other[-1]), [str(key[-1])]) for other in unknown):
            yield key, f"this section is missing. Add `{key[0]}: {{}}`." if len(key) == 1 else "this key is required."


def _describe(detail: ErrorDetails) -> str:
    value = detail["input"]
    if detail["type"] == "literal_error":
        choices = detail["ctx"]["expected"]
        return f"expected {choices}, not {shown(value)}." + suggest(str(value), re.findall(r"'([^']*)'", choices))
    if detail["type"] in _EXPECTED:
        return f"expected {_EXPECTED[detail['type']]}, not {shown(value)}."
    return f"{re.sub(r'^(Input|List|String|Dictionary) ', '', detail['msg'])}; it is {shown(value)}."


def _keys_at(root: type[BaseModel], key: Key) -> list[str]:
    """The keys of the mapping at `key`. Parts that are the user's own names match no field, and are passed over."""
    section, names_ahead = root, False
    for part in key:
        field = next((f for name, f in section.model_fields.items() if (f.alias or name) == part), None)
        if names_ahead or field is None:
            names_ahead = False
            continue
        found, names_ahead = _section_in(field.annotation)
        section = found or section
    return [field.alias or name for name, field in section.model_fields.items()]


def _section_in(annotation: Any) -> tuple[type[BaseModel] | None, bool]:
    """The section that a field holds, and whether it holds it by name."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, False
    for argument in get_args(annotation):
        found, by_name = _section_in(argument)
        if found:
            return found, by_name or getattr(annotation, "__origin__", None) is dict
    return None, False
