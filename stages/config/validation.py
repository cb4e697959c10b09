"""Turns the settings classes into pydantic types, which validate params.yaml and give its JSON Schema."""

import dataclasses
import functools
import operator
import types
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
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from stages.lib.declare.errors import suggest
from stages.lib.declare.plugins import task_names
from stages.lib.declare.settings import (
    After,
    Before,
    Expecting,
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
