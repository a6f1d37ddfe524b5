"""The shortcuts that keep reads of a large store quick do not change what they return."""

import random
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from afterrun.model.grading import GradedTranscript
from afterrun.model.transcript import Message, ToolCall, Transcript
from afterrun.store import transcripts
from afterrun.store.database import Transaction
from afterrun.store.file import FileDatabase
from afterrun.store.grades import GradeStore
from afterrun.store.releases import find_releases
from afterrun.store.rows import TranscriptRows

START = datetime(2025, 1, 1, tzinfo=UTC)


@pytest.fixture
def database(tmp_path):
    with closing(FileDatabase(tmp_path / "afterrun.duckdb")) as database:
        yield database


def save(database, made):
    rows = [TranscriptRows.of(GradedTranscript(one, []), True, []) for one in made]
    transcripts.TranscriptStore(database, GradeStore(database)).save(rows, [])


@pytest.mark.parametrize("are_renumbered", [False, True])
def test_rows_are_fetched_even_if_they_move_meanwhile(database, monkeypatch, are_renumbered):
    with database.writing() as tables:
        tables.cursor.execute("CREATE TABLE internal.t AS SELECT n::TEXT n FROM range(50000) r(n)")

    def as_before_a_checkpoint(self, *arguments, rows=Transaction.rows):
        first, *others = rows(self, *arguments)
        return [first | {"test": "rowid BETWEEN 7 AND 9"}, *others]

    if are_renumbered:
        monkeypatch.setattr(Transaction, "rows", as_before_a_checkpoint)
    with database.reading() as tables:
        found = tables.fetch("n", "t", "n", ["5", "absent", "20000", "45000"])
    assert sorted(found["n"].to_pylist()) == ["20000", "45000", "5"]


@pytest.mark.parametrize("gap", [timedelta(seconds=1), timedelta(hours=1), timedelta(days=400)])
def test_the_users_own_and_then_the_nearest_transcripts_are_searched(database, monkeypatch, gap):
    monkeypatch.setattr(transcripts, "_NEARBY_SEARCHED", 6)
    messages = [Message("assistant", tool_calls=[ToolCall("get", {"id": "A-1"})])]
    users = {0: "ann", 10: "ann", 19: "ann", 9: "bob"}
    save(
        database,
        [
            Transcript(f"t{n}", started_at=START + n * gap, user_id=users.get(n), messages=messages)
            for n in range(20)
        ],
    )
    found = transcripts.nearby_ids(database, "t10", [], ["get"])
    assert set(found) == {"t0", "t19", "t8", "t9", "t11", "t12"}


@pytest.mark.parametrize("seed", range(3))
def test_releases_do_not_depend_on_how_dense_the_traffic_is(database, seed):
    rng, models = random.Random(seed), []
    for _ in range(8):  # stints of one model, and canaries of two
        models += rng.choices(rng.sample("abcd", rng.choice([1, 1, 2])), k=rng.randint(3, 200))
    gaps = {"one row": 3600, "mixed": 0.001, "both": 15}
    save(
        database,
        [
            Transcript(f"{service}-{n}", service=service, model=model, started_at=time)
            for service, gap in gaps.items()
            for n, model in enumerate(models)
            for time in [START + timedelta(seconds=n * gap)]
        ],
    )
    with database.writing() as tables:
        tables.cursor.execute("UPDATE internal.transcripts SET harness = model")
    found = {
        service: [
            (one.before_id.split("-")[1], one.after_id.split("-")[1], one.before, one.after)
            for one in find_releases(database, service, None)
        ]
        for service in gaps
    }
    assert found["one row"] and found["one row"] == found["mixed"] == found["both"]
