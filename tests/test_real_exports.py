"""What real frameworks sent, held against the ground truth of their scripts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun.collector.assembly import assemble
from afterrun.collector.files import read_file
from afterrun.model.spans import Batch
from helpers import TRACES

STACKS = sorted(path.name for path in TRACES.iterdir() if path.is_dir())


def request_files(folder):
    return sorted(folder.glob("[0-9]*"))


def stored(project):
    transcripts = {row["id"]: row for row in project.sql("from transcripts")}
    return transcripts, project.sql("from tool_calls order by seq")


def check_run(folder, transcripts, all_calls):
    expected = json.loads((folder / "expected.json").read_text())
    absent = expected["not_in_trace"]
    turns = [transcripts[trace_id] for trace_id in expected["trace_ids"]]
    for turn, user, final in zip(turns, expected["user"], expected["final"], strict=True):
        assert turn["input"] == (None if "user" in absent else user)
        assert turn["final_message"] == (None if "final" in absent else final)
        if "system" in absent:
            assert turn["system_prompt"] is None
        else:
            assert expected["system"] in turn["system_prompt"]
        assert (turn["session_id"], turn["model"]) == (expected["session_id"], expected["model"])
        assert turn["complete"] == expected["content_captured"] == (not turn["warnings"])
    for total in ("llm_calls", "input_tokens", "output_tokens"):
        assert sum(turn[total] for turn in turns) == expected[total]
    assert sum(turn["cost_usd"] for turn in turns) > 0

    calls = [call for turn in turns for call in all_calls if call["transcript_id"] == turn["id"]]
    for call, wanted in zip(calls, expected["tool_calls"], strict=True):
        assert call["name"] == wanted["name"]
        assert call["arguments"] == (
            None if "tool_calls.arguments" in absent else wanted["arguments"]
        )
        assert (call["error"] is not None) == (wanted["error"] and "tool_calls.error" not in absent)
        if "tool_calls.result" in absent:
            assert call["result"] is None
        elif wanted["error"] and "tool_calls.error" in absent:
            assert "order not found" in json.dumps(call["result"])
        else:
            assert call["result"] == wanted["result"]


@pytest.mark.parametrize("stack", STACKS)
def test_import_matches_the_ground_truth(project, stack):
    runs = sorted(path.parent for path in (TRACES / stack).glob("*/expected.json"))
    project.run("import", *(file for run in runs for file in request_files(run)))
    transcripts, calls = stored(project)
    assert len(transcripts) == 5
    for run in runs:
        check_run(run, transcripts, calls)


@given(st.sampled_from(sorted(TRACES.glob("*/*/*-traces.pb"))), st.randoms())
def test_order_and_repeats_make_no_difference(path, random):
    def spans():
        return [span for piece in read_file(path) for span in piece.spans]

    mixed = spans() + random.sample(spans(), 2)
    random.shuffle(mixed)
    assert assemble("t", Batch(mixed)) == assemble("t", Batch(spans()))
