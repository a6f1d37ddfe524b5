"""What real frameworks sent, held against the ground truth of their scripts."""

import json
import random
import tempfile
from pathlib import Path

import pytest

from afterrun.api.results import json_rows
from afterrun.client import connect
from afterrun.collector.importers import read_file
from afterrun.model.spans import Batch, Span
from afterrun.project.settings import Project
from helpers import RULE, TRACES, shared

STACKS = """anthropic-openllmetry google-adk google-adk-legacy google-adk-no-content langfuse
    langgraph-langsmith mlflow openinference-langgraph openinference-openai
    openinference-openai-agents openinference-smolagents openllmetry-openai otel-openai-v2-events
    otel-openai-v2-nocontent otel-openai-v2-spans pydantic-ai strands vercel-ai-6
    vercel-ai-7""".split()


def runs_of(stack):
    folder = TRACES / stack if (TRACES / stack).exists() else shared(f"traces/{stack}")
    return sorted(path.parent for path in folder.glob("*/expected.json"))


def request_files(folder):
    return sorted(folder.glob("[0-9]*"))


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
def test_import_matches_the_ground_truth(support, stack):
    runs = runs_of(stack)
    support.run("import", *(file for run in runs for file in request_files(run)))
    with connect(Project(support.root)) as service:
        transcripts = {row["id"]: row for row in rows(service, "from transcripts")}
        calls = rows(service, "from tool_calls order by seq")
        failures = rows(service, "select grader, transcript_id from grades where verdict = 'fail'")
    assert len(transcripts) == 5
    for run in runs:
        check_run(run, transcripts, calls)
    shipped = json.loads((runs[0].parent / "shipped/expected.json").read_text())
    caught = [{"grader": RULE, "transcript_id": shipped["trace_ids"][0]}]
    assert failures == (caught if shipped["content_captured"] else [])


@pytest.mark.parametrize("stack", STACKS)
def test_splitting_shuffling_and_repeating_make_no_difference(stack):
    def records():
        files = [file for run in runs_of(stack) for file in request_files(run)]
        return [
            record for file in files for piece, _ in read_file(file) for record in piece.records
        ]

    whole = stored_after([records()])
    for seed in range(2):
        chance = random.Random(f"{stack} {seed}")
        mixed = records() + records()
        chance.shuffle(mixed)
        cuts = sorted(chance.sample(range(len(mixed)), 5))
        requests = [mixed[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert stored_after(requests) == whole, f"seed {seed}"


def rows(service, query):
    return list(json_rows(service.query(query)))


def stored_after(requests):
    """Each request is assembled before the next one comes, as with a slow sender."""
    with tempfile.TemporaryDirectory() as folder, connect(Project(Path(folder))) as service:
        for records in requests:
            spans = [record for record in records if isinstance(record, Span)]
            logs = [record for record in records if not isinstance(record, Span)]
            service.finish(service.ingest(Batch(spans, logs)).trace_ids)
        ids = [row["id"] for row in rows(service, "select id from transcripts order by id")]
        counts = rows(
            service, "select (select count(*) from spans), (select count(*) from internal.logs)"
        )
        return counts, [service.find(one).transcript for one in ids]
