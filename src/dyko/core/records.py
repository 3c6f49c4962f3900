"""Frozen, validated records, for settings and for the metadata in stored files."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dyko.core.errors import InputError


class Record(BaseModel):
    """An immutable model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, object], source: object) -> Self:
        """Validate external `values`, or raise an `InputError` whose message starts with `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            messages = [_format_error(detail["loc"], detail["msg"]) for detail in error.errors()]
            raise InputError(f"{source}: {'; '.join(messages)}.") from error


class StoredRecord(Record):
    """A record that is written to disk or hashed.

    Every field declares its JSON key with `stored_as`, so renaming an attribute changes no file.
    """

    model_config = ConfigDict(validate_by_name=True, validate_by_alias=True, serialize_by_alias=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if missing := [name for name, field in cls.model_fields.items() if field.alias is None]:
            raise TypeError(f"{cls.__name__} declares no stored key for: {', '.join(missing)}.")


def _format_error(location: tuple[int | str, ...], message: str) -> str:
    """Prefix `message` with `location`. Backticks let the command layer show a parameter as its flag."""
    return f"`{'.'.join(map(str, location))}`: {message}" if location else message


def stored_as(key: str) -> Any:
    """Declare `key` as a field's JSON key, as in `feature_dim: Annotated[int, stored_as("width")]`."""
    return Field(alias=key)
