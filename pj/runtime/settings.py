"""The kinds of value that settings take, which pydantic checks, and the command-line flags that are made of them."""

import argparse
import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    Strict,
    StrictFloat,
    StrictInt,
    TypeAdapter,
    ValidationError,
)


def _greedy_or_warm(temperature: float) -> float:
    if 0 < temperature < 0.01:
        raise ValueError("expected 0 for greedy decoding, or 0.01 or more")
    return temperature


def _tuple_as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


Natural = Annotated[StrictInt, Field(ge=0)]
Count = Annotated[StrictInt, Field(ge=1)]
NonNegative = Annotated[StrictFloat, Field(ge=0)]
Share = Annotated[StrictFloat, Field(gt=0, le=1)]
Fraction = Annotated[StrictFloat, Field(ge=0, le=1)]
HeldOutShare = Annotated[float, Field(ge=0, lt=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Temperature = Annotated[float, Field(ge=0, le=2), AfterValidator(_greedy_or_warm)]
Names = Annotated[list[str], Strict(), BeforeValidator(_tuple_as_list)]  # never a set, whose order varies


def reasons(error: ValidationError) -> str:
    """Say why the first wrong value is wrong. pydantic reports each of the types that it could have had."""
    entries = error.errors()
    messages = [entry["msg"] for entry in entries if entry["loc"][:1] == entries[0]["loc"][:1]]
    return ", or ".join(dict.fromkeys(messages)).lower()


def describe(error: ValidationError) -> str:
    """Name the first setting that is wrong, with its value and the reasons."""
    first = error.errors()[0]
    return f"{first['loc'][0]} = {first['input']!r}: {reasons(error)}"


def flag_of(kind: Any) -> Callable[[str], Any]:
    """Make an argparse `type`, which converts a flag's text to a value of this kind. A dict is given as JSON."""
    is_dict = kind == dict[str, Any] | None

    def convert(text: str) -> Any:
        try:
            return TypeAdapter(kind).validate_python(json.loads(text) if is_dict else text, strict=False)
        except ValidationError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {reasons(error)}") from None
        except json.JSONDecodeError:
            raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r}") from None

    return convert


def add_flags(group: argparse._ActionsContainer, settings: type[BaseModel]) -> None:
    """Add a flag for each field, with the field's docstring as its help."""
    for name, field in settings.model_fields.items():
        if field.annotation is bool:
            action = argparse.BooleanOptionalAction if field.default else "store_true"
            group.add_argument(f"--{name}", action=action, help=field.description)
        else:
            default = "" if field.default is None else f" (default: {field.default})"
            kind = flag_of(field.rebuild_annotation())
            group.add_argument(f"--{name}", type=kind, help=f"{field.description}{default}")
