"""The parts of a config: its sections, and values as people write them, such as `3e-4`, `10M` and `LSTM`."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_NUMBER = re.compile(r"([-+]?(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:[eE][-+]?\d{1,3})?)\s*([kKMB]?)")
_SUFFIXES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and len(value) < 1000 and (match := _NUMBER.fullmatch(value.strip())):
        exact = Decimal(match[1].replace("_", "")) * _SUFFIXES[match[2]]
        return int(exact) if exact == exact.to_integral_value() else float(exact)
    return value


def _word(value: object) -> object:
    if value is None or value is False:  # how YAML reads `memory: null` and `memory: off`
        return "none"
    return value.strip().lower() if isinstance(value, str) else value


def _mapping(value: object) -> object:
    """An empty section is an empty mapping, and names stay text even if they look like numbers."""
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else value or {}


Named = BeforeValidator(_mapping)
Word = BeforeValidator(_word)
Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), BeforeValidator(_number)]


def merged(base: Mapping[str, Any], changes: Mapping[str, object], whole_in: tuple[str, ...] = ("",)) -> dict[str, Any]:
    """Sections merge key by key, except that the entries of the section at `whole_in` replace each other whole."""
    result = dict(base)
    for key, value in changes.items():
        is_turned_off = key == "pointers" and value == {}
        if whole_in and not is_turned_off and isinstance(value, Mapping) and isinstance(result.get(key), Mapping):
            value = merged(result[key], value, whole_in[1:] if key == whole_in[0] else ("",))
        result[key] = value
    return result


def flatten(data: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: object) -> object:
        return {} if value is None else value
