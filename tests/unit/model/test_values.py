"""JSON values that were read from untrusted text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun.model.values import dump_json, parse_json


@given(st.lists(st.sampled_from(['"\\ud83d"', '"\\ud83d\\ude00"', "NaN", "1e999", "1" * 30, "{}"])))
def test_parsed_json_can_always_be_written_again(items):
    value = parse_json(f"[{','.join(items)}]")
    assert json.loads(dump_json(value).encode(), parse_constant=pytest.fail) == value
