from typing import Annotated

import pytest

from dyko.core.errors import InputError
from dyko.core.records import StoredRecord, stored_as


class ExampleRecord(StoredRecord):
    feature_dim: Annotated[int, stored_as("width")]


def test_the_stored_key_is_independent_of_the_attribute_name():
    record = ExampleRecord(feature_dim=3)
    assert record.model_dump_json() == '{"width":3}'
    assert ExampleRecord.parse({"width": 3}, "file") == record


def test_a_field_without_a_stored_key_is_rejected():
    with pytest.raises(TypeError, match="no stored key for: seed"):

        class IncompleteRecord(ExampleRecord):
            seed: int = 0


def test_an_invalid_field_is_named_as_a_parameter():
    with pytest.raises(InputError, match="file: `width`: Input should be a valid integer"):
        ExampleRecord.parse({"width": "wide"}, "file")
