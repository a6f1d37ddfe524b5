"""A damaged OTLP request is read in part or refused."""

from hypothesis import given
from hypothesis import strategies as st

from afterrun.collector.otlp.decoding import (
    Undecodable,
    from_json,
    from_protobuf,
)
from helpers import TRACES, export, request, span

BODIES = [export("good")[0][0].read_bytes(), (TRACES / "google-adk/good/02-logs.pb").read_bytes()]


@given(
    st.sampled_from(BODIES), st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4)
)
def test_damaged_protobuf_is_read_in_part_or_refused(body, damage):
    damaged = bytearray(body)
    for at, byte in damage:
        damaged[at % len(body)] = byte
    try:
        batch = from_protobuf(bytes(damaged)).batch
    except Undecodable:
        assert damage
    else:
        assert all(len(one.trace_id) == 32 for one in batch.spans)
        assert batch.records or damage


@given(
    st.sampled_from(list(span(2))),
    st.sampled_from([None, 1.5, -1, "x", [], [1], {}, {"a": 1}, True]),
)
def test_a_json_span_with_any_field_wrong_costs_only_itself(key, value):
    decoded = from_json(request(span(1), span(2) | {key: value}))
    assert decoded.batch.spans[0].span_id == f"{1:016x}"
    assert len(decoded.batch.spans) + decoded.rejected.total() == 2
