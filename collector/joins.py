"""Finds a trace for log records that were sent without a trace id."""

import hashlib

from afterrun.collector.attributes import text
from afterrun.collector.dialects.claude_code import SPAN_PREFIX, join_keys
from afterrun.collector.evaluations import is_evaluation
from afterrun.model.spans import Batch, Join


def place_loose_logs(batch: Batch) -> list[Join]:
    """Gives the loose records of one user turn an id of their own, and says what they join on."""
    spans = [span for span in batch.spans if span.name.startswith(SPAN_PREFIX)]
    joins = {Join(span.trace_id, key, False) for span in spans for key in join_keys(span)}
    for log in batch.logs:
        loose = log.trace_id is None
        if loose and (turn := text(log.event.attributes, "prompt.id")):
            session = text(log.event.attributes, "session.id")
            log.trace_id = hashlib.sha256(f"{session} {turn}".encode()).hexdigest()[:32]
        elif loose and is_evaluation(log):  # it names its target by a response's id
            log.trace_id = hashlib.sha256(log.digest.encode()).hexdigest()[:32]
        if log.trace_id:
            joins.update(Join(log.trace_id, key, loose) for key in join_keys(log))
    return list(joins)
