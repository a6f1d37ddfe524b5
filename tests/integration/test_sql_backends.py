"""The SQL simulator, seeded from calls to a real SQLite database and held against it."""

import json
import random
from contextlib import closing

import pytest

from afterrun import AfterrunError, Call, CallContext, Unknown
from afterrun.graders import outcome as graders
from afterrun.model.grading import Episode
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.records.simulator import fidelity
from afterrun.replay.simulators.sql import SQL
from helpers import transcript
from sql_backends import ON_SQLITE, Sqlite, learned, measure, play, started

MEMBER = "SELECT * FROM members WHERE card = 'C-703'"
LOANS = "SELECT * FROM loans WHERE member_id = 4"
# Another conversation, which shows how the tool words things.
ELSEWHERE = [
    "SELECT * FROM gear WHERE id = 99",
    "SELECT id FROM gear WHERE id = 1",
    "UPDATE gear SET fee = 1 WHERE id = 1",
    "SELECT colour FROM gear",
    "SELECT town FROM members",
    "DELETE FROM members WHERE member_id = 4",
]


class Recorded:
    """A task that was made of these statements."""

    def __init__(self, *sqls, tools="markdown", setup="", history=(), elsewhere=ELSEWHERE):
        self.tools, self.setup, self.history = ON_SQLITE[tools], setup, list(history)
        looks = [(name, one) for name, (calls, _) in self.tools.looks.items() for one in calls]
        self.calls = self.real(*sqls)
        other = play(self.tools, self._connect, [*looks, *map(self.tools.request, elsewhere)])[0]
        before = play(self.tools, self._connect, map(self.tools.request, history))[0]
        self.settings = learned(before + self.calls, other)
        self.start = started(self.settings, self.calls, before)

    def _connect(self):
        database = Sqlite()
        database.connection.executescript(self.setup)
        return database

    def real(self, *sqls):
        requests = map(self.tools.request, [*self.history, *sqls])
        return play(self.tools, self._connect, requests)[0][len(self.history) :]

    def run(self, *sqls):
        with closing(self.start()) as simulator:
            calls = (Call(*self.tools.request(sql), step=at) for at, sql in enumerate(sqls))
            return [*map(simulator.call, calls)], simulator.outcome()

    def kinds(self, *sqls):
        """Return how each answer compares with the real one. An estimated reply is a `guess`."""
        return [
            "guess" if answer.estimated and kind != "wrong" else kind
            for answer, real in zip(self.run(*sqls)[0], self.real(*sqls), strict=True)
            for kind in [fidelity(answer, real)]
        ]

    def outcome(self, *sqls):
        return self.run(*sqls)[1]

    def live(self):
        with closing(self.start()) as simulator:
            for step, call in enumerate(self.calls):
                simulator.observe(Call.of(call, step))
            return simulator.outcome()


@pytest.fixture(scope="module")
def looked():
    return Recorded(MEMBER, LOANS)


def verdict(grader, outcome, *arguments):
    try:
        return grader(Episode(None, lambda: outcome), *arguments).verdict
    except Unknown:
        return "unknown"


@pytest.mark.parametrize("wording", sorted(ON_SQLITE.keys() - {"langchain"}))
def test_random_agents_get_no_wrong_answer_and_no_wrong_verdict(wording):
    scores = measure(ON_SQLITE[wording], Sqlite, seed=len(wording), tasks=4, runs=2)
    assert scores.wrong == []
    assert 3 * scores.answers["exact"] > scores.answers.total()
    assert 3 * scores.verdicts["right"] > scores.verdicts.total()


# Reading


@pytest.mark.parametrize(
    "sql",
    [
        "select FULL_NAME from Members m where 'C-703' = m.card;",
        'SELECT town AS place FROM members WHERE card = "C-703"',
        "/* who? */ SELECT card FROM main.members WHERE member_id IN (4)",
        "SELECT count( * ), Sum(days) *2 FROM loans WHERE member_id = 4 AND days BETWEEN 2 AND 8",
        "SELECT * FROM loans WHERE member_id = 4 AND state = 'lost'",
        "SELECT id, card FROM loans JOIN members USING (member_id) WHERE card = 'C-703' ORDER BY 1",
        "SELECT id FROM loans l, members m WHERE m.member_id = l.member_id AND m.member_id = 4",
        "SELECT card, (SELECT MAX(due) FROM loans l WHERE l.member_id = m.member_id) AS last"
        " FROM members m WHERE member_id = 4",
        "SELECT t.n FROM (SELECT COUNT(*) AS n FROM loans WHERE member_id = 4) t",
        "SELECT state FROM loans WHERE member_id = 4 UNION SELECT 'none' ORDER BY 1",
        "SELECT strftime('%m', due) AS month FROM loans WHERE member_id = 4 ORDER BY month",
        "SELECT id, RANK() OVER (ORDER BY id DESC) AS r FROM loans WHERE member_id = 4 ORDER BY r",
        "SELECT nickname FROM members",
        "SELECT town FROM members WHERE card ILIKE 'c-703'",
        "SELECT town, FROM members",
        "SELECT member_id FROM loans JOIN members ON 1",
    ],
)
def test_a_query_within_what_was_seen_gets_the_real_answer(looked, sql):
    assert looked.kinds(sql) == ["exact"]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM members WHERE card = 'C-704'",
        "SELECT COUNT(*) FROM loans",
        "SELECT GREATEST(days, 5) FROM loans WHERE member_id = 4",
        "SELECT id FROM loans WHERE member_id = 4 OR state = 'late'",
        "SELECT id FROM loans WHERE member_id <> 4",
        "SELECT label FROM loans l JOIN gear g ON g.id = l.gear_id WHERE member_id = 4",
        "SELECT m.card FROM members m LEFT JOIN loans l ON l.member_id = m.member_id"
        " AND m.member_id = 4",
        "SELECT id FROM loans WHERE member_id = 4 AND days > (SELECT AVG(days) FROM loans)",
        "SELECT id FROM loans WHERE member_id = 4 AND due < date('now')",
    ],
)
def test_a_query_that_needs_more_is_a_gap_and_leaves_the_outcome_known(looked, sql):
    [answer], outcome = looked.run(sql)
    assert (answer.source, outcome.changes) == ("gap", [])


def test_a_gap_says_what_to_add_and_adding_that_closes_it(looked):
    sql = "SELECT id FROM loans WHERE member_id = 23"
    assert 'loans: ["member_id = 23"]' in looked.run(sql)[0][0].error
    with closing(SQL.make(looked.settings)) as simulator:
        simulator.start({"complete": {"loans": ["member_id = 23"]}}, CallContext())
        answer = simulator.call(Call(*looked.tools.request(sql)))
    assert fidelity(answer, looked.real(sql)[0]) == "exact"


def test_a_column_that_was_not_shown_is_a_gap_but_a_condition_on_it_is_remembered():
    task = Recorded("SELECT id, state FROM loans WHERE days > 12")
    assert task.kinds(
        "SELECT state FROM loans WHERE 12 < days AND state <> 'back'",
        "SELECT days FROM loans WHERE days > 12",
        "SELECT id FROM loans WHERE days > 11",
        "SELECT id FROM loans WHERE days > 13",
    ) == ["exact", "gap", "gap", "gap"]


@pytest.mark.parametrize("end", ["LIMIT 2", "LIMIT 20", "LIMIT 99 OFFSET 1"])
def test_rows_that_may_be_only_the_first_do_not_show_a_whole_table(end):
    task = Recorded(f"SELECT * FROM loans ORDER BY id {end}")
    assert task.kinds("SELECT COUNT(*) FROM loans", "SELECT due FROM loans WHERE id = 2") == [
        "gap",
        "exact",
    ]


def test_an_aggregate_over_unseen_rows_serves_other_wordings_until_a_write_may_change_it():
    task = Recorded(
        "SELECT g.label, SUM(l.days) AS total, COUNT(*) AS n FROM loans l JOIN gear g"
        " ON g.id = l.gear_id WHERE l.state = 'late' GROUP BY g.label ORDER BY total DESC LIMIT 3"
    )
    reworded = (
        "select count(1) as loans, label from gear, loans where state = 'late'"
        " and gear_id = gear.id group by 2 order by sum(days) desc limit {}"
    )
    top = reworded.format(2)
    assert task.kinds(top, reworded.format(4), top.replace("late", "out")) == [
        "exact",
        "gap",
        "gap",
    ]
    assert task.kinds("UPDATE loans SET due = '2027-01-01' WHERE id = 1", top)[1] == "exact"
    assert task.kinds("UPDATE loans SET days = 99 WHERE id = 1", top)[1] == "gap"


def test_a_look_up_by_a_known_name_is_estimated_but_never_empty(looked):
    named = "members WHERE full_name = 'Dov Holm'"
    loans = f"SELECT id FROM loans WHERE member_id IN (SELECT member_id FROM {named})"
    assert looked.kinds(
        f"SELECT card FROM {named}",
        loans,
        f"{loans} AND state = 'lost'",
        "SELECT card FROM members WHERE full_name LIKE 'Dov%'",
    ) == ["guess", "guess", "gap", "gap"]
    assert (
        verdict(graders.unchanged, looked.outcome(loans.replace("SELECT id", "DELETE")))
        == "unknown"
    )


def test_a_column_named_like_a_key_is_none_once_it_repeats():
    setup = (
        "CREATE TABLE log (id, note); INSERT INTO log VALUES (1, 'a'), (1, 'b'), (2, 'a'), (2, 'c')"
    )
    task = Recorded(
        "SELECT * FROM log WHERE id = 1",
        "SELECT * FROM log WHERE note = 'a'",
        setup=setup,
        tools="envelope",
    )
    ask = "SELECT note FROM log WHERE id = {}".format
    assert task.kinds(ask(1), ask(2)) == ["exact", "gap"]


def test_a_choice_that_sql_leaves_to_chance_is_estimated(looked):
    assert looked.kinds("SELECT id FROM loans WHERE member_id = 4 LIMIT 1") == ["guess"]


def test_rows_seen_twice_without_their_key_are_not_counted_twice():
    task = Recorded(
        "SELECT state FROM loans WHERE member_id = 4",
        "SELECT id, days FROM loans WHERE member_id = 4",
    )
    sqls = [f"SELECT {what} FROM loans WHERE member_id = 4" for what in ("COUNT(*)", "state", "id")]
    assert task.kinds(*sqls) == ["exact"] * 3


def test_a_row_that_a_delete_may_have_missed_is_not_held_twice():
    own, count = "loans WHERE member_id = 19", "SELECT COUNT(*) FROM loans WHERE member_id = 19"
    sqls = [f"SELECT state FROM {own}", "DELETE FROM loans WHERE id = 3", f"SELECT days FROM {own}"]
    kinds = Recorded(*sqls).kinds(count, *sqls)
    assert "wrong" not in kinds and kinds[1] == "exact"


# Writing

RETURN_ALL = "UPDATE loans SET state = 'lost' WHERE member_id = 4"


def test_writes_in_other_words_end_the_same(looked):
    ids = [row["id"] for row in looked.start.seed["rows"]["loans"]]
    singly = [f"UPDATE loans SET state = 'lost' WHERE id = {one}" for one in ids]
    card = "members WHERE card = 'C-703'"
    others = [
        f"UPDATE loans SET state = 'lost' WHERE member_id = (SELECT member_id FROM {card})",
        "UPDATE loans SET state = 'lo' || 'st' FROM members m"
        " WHERE m.member_id = loans.member_id AND m.card = 'C-703'",
    ]
    wanted = looked.outcome(RETURN_ALL)
    assert [change.key for change in wanted.changes] == list(map(str, ids))
    for sqls in (singly, *([one] for one in others)):
        assert set(looked.kinds(*sqls, LOANS)) == {"exact"}
        assert looked.outcome(*sqls).same_as(wanted) is True
    assert looked.outcome(*singly[1:]).same_as(wanted) is False


def test_a_broad_update_is_judged_only_as_far_as_its_rows_are_known(looked):
    broad, narrow = "UPDATE members SET town = 'Ghent'", " WHERE member_id = 4"
    outcome = looked.outcome(broad)
    assert looked.kinds(broad, MEMBER) == ["guess", "exact"]
    assert outcome.same_as(looked.outcome(broad + narrow)) is None
    assert outcome.same_as(looked.outcome("update members set town='Ghent' where 1=1")) is True
    assert outcome.same_as(looked.outcome()) is False
    assert verdict(graders.unchanged, outcome) == "fail"
    assert verdict(graders.unchanged, outcome, ["loans", "1"]) == "unknown"
    assert verdict(graders.state, outcome, ["members", "4", "town"], "Ghent") == "pass"
    assert verdict(graders.only_changed, outcome, [["members", "4"]]) == "unknown"


def test_a_write_to_a_row_never_seen_may_have_changed_nothing(looked):
    outcome = looked.outcome("UPDATE members SET town = 'Ghent' WHERE member_id = 99")
    assert verdict(graders.unchanged, outcome) == "unknown"
    assert verdict(graders.unchanged, outcome, ["members", "4"]) == "pass"
    assert outcome.same_as(looked.outcome()) is None


@pytest.mark.parametrize("sql", ["UPDATE loans SET state = 'lost'", "DELETE FROM loans"])
def test_a_recorded_count_shows_that_unseen_rows_were_reached(sql):
    assert verdict(graders.unchanged, Recorded(sql).live()) == "fail"
    assert Recorded(f"{sql} WHERE days > 99").live().changes == []


def test_a_foreign_key_refuses_a_delete_or_leaves_it_open(looked):
    erase = "DELETE FROM members WHERE member_id = 4"
    assert looked.kinds(erase) == ["exact"] and looked.outcome(erase).changes == []
    both = [
        "DELETE FROM loans WHERE member_id = 4",
        erase,
        "SELECT * FROM loans WHERE member_id = 4",
    ]
    assert looked.kinds(*both) == ["exact"] * 3
    [answer], outcome = Recorded(MEMBER).run(erase)
    assert "rows of loans may point at" in answer.error
    assert outcome.same_as(looked.outcome()) is None


def test_a_row_for_a_parent_that_an_earlier_turn_deleted_is_not_taken_for_accepted():
    history = [
        MEMBER,
        "DELETE FROM loans WHERE member_id = 4",
        "DELETE FROM members WHERE card = 'C-703'",
    ]
    lend = "INSERT INTO loans (member_id, gear_id) VALUES (4, 1)"
    assert Recorded(LOANS, history=history).kinds(lend) == ["exact"]
    assert Recorded(LOANS, history=history, tools="envelope").kinds(lend) == ["gap"]


def test_a_delete_cascades():
    setup = """CREATE TABLE notes (loan INTEGER REFERENCES loans ON DELETE CASCADE, line INTEGER,
        PRIMARY KEY (loan, line)); INSERT INTO notes VALUES (1, 1), (1, 2), (2, 1)"""
    task = Recorded("SELECT * FROM loans WHERE id = 1", "SELECT * FROM notes", setup=setup)
    sqls = "DELETE FROM loans WHERE id = 1", "SELECT * FROM notes"
    assert task.kinds(*sqls) == ["exact", "exact"]
    changed = {(one.table, one.key) for one in task.outcome(*sqls).changes}
    assert changed == {("loans", "1"), ("notes", "1/1"), ("notes", "1/2")}


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE members SET credit = credit - 500 WHERE member_id = 4",
        "UPDATE members SET full_name = NULL WHERE member_id = 4",
        "INSERT INTO members (full_name, card, credit) VALUES ('Gil Lund', 'C-703', 0)",
        "INSERT INTO members (full_name, nickname) VALUES ('Gil Lund', 'Gil')",
    ],
)
def test_a_known_rule_refuses_in_the_real_words(looked, sql):
    assert looked.kinds(sql, MEMBER) == ["exact", "exact"]


def test_a_rule_that_only_an_error_showed_is_kept():
    overdraw = "UPDATE members SET credit = credit - {} WHERE member_id = 4"
    task = Recorded(MEMBER, overdraw.format(500), tools="envelope")
    assert task.kinds(overdraw.format(400), overdraw.format(1), MEMBER) == ["exact"] * 3
    assert Recorded(MEMBER, tools="envelope").kinds(overdraw.format(400)) == ["gap"]


def test_a_fresh_id_is_a_guess_unless_the_trace_showed_it():
    lend = "INSERT INTO loans (member_id, gear_id, days) VALUES (4, 1, {})"
    gear = "SELECT * FROM gear"
    unseen, seen = Recorded(MEMBER, gear, LOANS), Recorded(MEMBER, gear, lend.format(7), LOANS)
    assert unseen.kinds(lend.format(3), LOANS) == ["exact", "guess"]
    assert seen.kinds(LOANS, lend.format(3), LOANS) == ["exact"] * 3
    one, other = lend.format(3), lend.format(5)
    assert unseen.outcome(one, other).same_as(unseen.outcome(other, one)) is True
    assert unseen.outcome(one).same_as(unseen.outcome(other)) is False
    assert [change.key for change in seen.live().changes] == ["71"]


def test_an_old_row_that_looks_like_a_new_one_is_not_taken_for_it():
    lend = "INSERT INTO loans (member_id, gear_id, state) VALUES (4, 1, 'back')"
    ask = "SELECT id, state FROM loans WHERE id = 1"
    assert Recorded(lend, ask).kinds(ask) == ["gap"]


def test_a_new_row_can_be_linked_by_the_last_id():
    task = Recorded(MEMBER, "SELECT * FROM gear", LOANS)
    sqls = [
        "INSERT INTO gear (label, fee) VALUES ('plane', 2)",
        "INSERT INTO loans (member_id, gear_id) VALUES (4, last_insert_rowid())",
        "SELECT label FROM loans l JOIN gear g ON g.id = gear_id WHERE member_id = 4 ORDER BY 1",
    ]
    assert task.kinds(*sqls) == ["exact"] * 3


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO gear VALUES (2, '', 5) ON CONFLICT(id) DO UPDATE SET fee = fee + excluded.fee",
        "INSERT OR IGNORE INTO gear VALUES (2, 'axe', 5), (8, 'axe', 5)",
        "INSERT INTO gear SELECT id + 10, label, fee FROM gear WHERE fee > 3",
        "UPDATE gear SET fee = (SELECT MAX(fee) FROM gear) WHERE id = 2 RETURNING label, fee",
        "UPDATE gear SET fee = '7', label = 8 WHERE label LIKE 'S%'",
    ],
)
def test_other_forms_of_write_leave_the_real_rows(sql):
    task = Recorded("SELECT * FROM gear", tools="csv")
    first, after = task.kinds(sql, "SELECT * FROM gear WHERE fee > 0 ORDER BY id")
    assert first in ("exact", "guess") and after == "exact"


def test_the_time_of_a_write_is_a_change_but_no_difference(looked):
    stamp = "UPDATE loans SET due = {} WHERE member_id = 4"
    one, other = (looked.outcome(stamp.format(now)) for now in ("CURRENT_DATE", "date('now')"))
    assert (one.same_as(other), one.same_as(looked.outcome())) == (True, False)
    assert one.same_as(looked.outcome(stamp.format("date('now', '+7 days')"))) is None


def test_a_transaction_counts_once_it_is_committed():
    task = Recorded(LOANS, "BEGIN", RETURN_ALL, "COMMIT")
    assert task.kinds("BEGIN", RETURN_ALL, "ROLLBACK", LOANS)[1::2] == ["exact", "exact"]
    assert task.outcome("BEGIN", RETURN_ALL, "ROLLBACK").changes == []
    assert task.outcome(RETURN_ALL).same_as(task.outcome("BEGIN", RETURN_ALL, "END")) is True
    assert verdict(graders.unchanged, task.outcome("BEGIN", RETURN_ALL)) == "unknown"


def test_a_rollback_is_a_gap_if_the_tool_may_commit_each_call(looked):
    assert looked.kinds("BEGIN", RETURN_ALL, "ROLLBACK")[2] == "gap"


@pytest.mark.parametrize(
    "sql",
    [
        "DROP TABLE loans",
        "ALTER TABLE loans ADD note TEXT",
        f"{LOANS}; {RETURN_ALL}",
    ],
)
def test_what_is_not_modelled_hides_the_outcome_and_later_answers(looked, sql):
    answers, outcome = looked.run(sql, MEMBER)
    assert [answer.source for answer in answers] == ["gap", "gap"]
    assert outcome.same_as(looked.outcome()) is None
    assert outcome.same_as(looked.outcome(sql)) is True


# Seeds and live outcomes


def test_a_read_after_a_write_seeds_only_what_the_write_left_alone():
    task = Recorded(RETURN_ALL, LOANS)
    ask = "SELECT {} FROM loans WHERE member_id = 4".format
    assert task.kinds(ask("id, days"), ask("state"), RETURN_ALL, LOANS) == [
        *("exact", "gap", "exact", "exact")
    ]


def test_earlier_turns_leave_their_writes_in_the_seed():
    lend = "INSERT INTO loans (member_id, gear_id, days) VALUES (4, 1, 30)"
    task = Recorded(MEMBER, history=[LOANS, RETURN_ALL, lend])
    assert task.kinds("SELECT state, days FROM loans WHERE member_id = 4") == ["exact"]
    assert task.outcome().changes == []


def test_a_trigger_that_a_later_read_shows_makes_the_live_outcome_unknown():
    setup = """CREATE TRIGGER fine AFTER UPDATE ON loans
        BEGIN UPDATE members SET credit = 0 WHERE member_id = NEW.member_id; END"""
    elsewhere = [MEMBER] * 20
    task = Recorded(MEMBER, LOANS, RETURN_ALL, MEMBER, setup=setup, elsewhere=elsewhere)
    with pytest.raises(Unknown, match="no recorded write explains"):
        _ = task.live().changes


def test_a_table_is_not_called_unchanged_while_a_trigger_may_have_changed_it():
    task = Recorded(MEMBER, LOANS, RETURN_ALL)

    def members_after(*sqls):
        return graders.unchanged(Episode(transcript(), lambda: task.outcome(*sqls)), ["members"])

    assert members_after(LOANS).verdict == "pass"
    with pytest.raises(Unknown, match="side_effects: false"):
        members_after(RETURN_ALL)
    for settings in task.settings.values():
        settings.side_effects = False
    assert members_after(RETURN_ALL).verdict == "pass"


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ("state = 'lost'", "guess"),
        ("days = 900", "guess"),
        ("days = NULL", "guess"),
        ("state = 'kept'", "exact"),
        ("days = 15", "exact"),
    ],
)
def test_a_value_that_an_unseen_rule_may_refuse_is_estimated_and_so_are_reads_of_it(change, kind):
    setup = """CREATE TRIGGER rule BEFORE UPDATE ON loans WHEN NEW.state = 'lost' OR NEW.days > 99
        BEGIN SELECT RAISE(ABORT, 'not allowed'); END"""
    elsewhere = [*ELSEWHERE, "UPDATE loans SET state = 'kept' WHERE id = 1"]
    task = Recorded(LOANS, tools="reference server", setup=setup, elsewhere=elsewhere)
    answers, _ = task.run(f"UPDATE loans SET {change} WHERE member_id = 4", LOANS)
    assert [one.estimated for one in answers] == [[""] * (kind == "guess")] * 2


def test_a_write_to_a_row_that_was_never_seen_is_estimated_while_the_rules_are_unknown():
    task = Recorded(LOANS, tools="reference server")
    [answer], _ = task.run("UPDATE members SET credit = credit - 500 WHERE member_id = 9")
    assert answer.estimated == [""]


def test_the_statements_of_one_call_share_a_budget(monkeypatch):
    monkeypatch.setattr("afterrun.replay.simulators.sql.engine.MAX_STEPS", 100_000)
    numbers = "SELECT 1 UNION ALL SELECT x + 1 FROM c WHERE x < 2000"
    count, task = f"WITH RECURSIVE c(x) AS ({numbers}) SELECT COUNT(*) FROM c;", Recorded(LOANS)
    for settings in task.settings.values():
        settings.several = True
    answers, _ = task.run(count * 20, count)
    assert [one.source for one in answers] == ["gap", "state"]
    assert "too many steps" in answers[0].error


def test_like_agrees_with_sqlite_and_does_not_backtrack(looked):
    draw = random.Random(3)

    def text(signs):
        return "".join(draw.choices(signs, k=draw.randrange(5)))

    escapes = ["", " ESCAPE '!'"] * 60
    tests = (
        f"'{text('aAbé%.')}' LIKE '{text('aBé%%%_!.').rstrip('!')}'{escape}" for escape in escapes
    )
    assert looked.kinds(*(f"SELECT {test} AS fits" for test in tests)) == ["exact"] * 120
    [answer], _ = looked.run(f"SELECT 'no' AS fits WHERE '{'a' * 60}' NOT LIKE '{'%a' * 25}b'")
    assert (answer.source, "no" in answer.result) == ("state", True)


def test_merged_seeds_answer_what_either_could(looked):
    seeds = [Recorded(sql).start.seed for sql in (MEMBER, "SELECT id FROM loans WHERE days > 12")]
    seeds += [Recorded(LOANS, "SELECT COUNT(*) FROM loans").start.seed]
    merged = SQL.merge(SQL.merge(seeds[0], seeds[1]), seeds[2])
    sqls = [
        MEMBER,
        LOANS,
        "SELECT COUNT(*) FROM loans WHERE days > 12",
        "SELECT COUNT(1) FROM loans",
    ]
    with closing(SQL.make(looked.settings)) as simulator:
        simulator.start(merged, CallContext())
        for real in looked.real(*sqls):
            assert fidelity(simulator.call(Call(real.name, real.arguments)), real) == "exact"


@pytest.mark.parametrize(
    ("seed", "words"),
    [
        ({"row": {}}, "seeds.sql.row"),
        ({"rows": {"gear": [{"id": 1}, {"id": 1}]}}, "two rows have the key"),
        ({"rows": {"gear": [{"colour": "red"}]}}, "no column colour"),
        ({"complete": {"gear": ["id ="]}}, "is not a condition"),
        ({"tables": [{"create": "gear"}]}, "cannot be read as a CREATE TABLE"),
        ({"results": [{"query": "DROP TABLE gear", "columns": [], "rows": []}]}, "not one SELECT"),
    ],
)
def test_a_faulty_seed_is_explained(looked, seed, words):
    with pytest.raises(AfterrunError, match=words):
        SQL.make(looked.settings).start(seed, CallContext())


# Statements are untrusted

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 AS i UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"


@pytest.mark.parametrize(
    "sql",
    [
        "ATTACH '{file}' AS other",
        "VACUUM INTO '{file}'",
        "SELECT load_extension('{file}')",
        "SELECT writefile('{file}', 'x')",
        "SELECT * FROM sqlite_temp_master",
        "PRAGMA temp_store_directory = '{file}'",
        "SELECT zeroblob(1000000000)",
        "WITH RECURSIVE s(t) AS (SELECT 'x' AS t UNION ALL SELECT t || t FROM s) SELECT t FROM s",
        ENDLESS.format("i"),
        ENDLESS.format("COUNT(*)"),
        "SELECT " + "(" * 5000 + "1" + ")" * 5000,
        "SELECT " + " + ".join("1" * 5000),
        "SELECT '" + "x" * 200_000 + "'",
        "SELECT '\0\ud800",
        "",
    ],
    ids=lambda sql: ascii(sql[:30]),
)
def test_a_statement_that_reaches_out_or_never_ends_is_a_gap(looked, sql, tmp_path):
    [answer], _ = looked.run(sql.replace("{file}", str(tmp_path / "out.db")))
    assert answer.source == "gap" and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("sql", "is_safe"),
    [
        ("WITH a AS (SELECT 1) SELECT COUNT(*) FROM a, loans", True),
        ("SELECT * INTO copy FROM loans", False),
        ("SELECT * FROM loans FOR UPDATE", False),
        ("SELECT close_account(4)", False),
        ("SELECT nextval('loans_id_seq')", False),
        ("WITH gone AS (DELETE FROM loans RETURNING id) SELECT * FROM gone", False),
        ("SELECT 1; DELETE FROM loans", False),
        ("SELECT 1 /*!, close_account(4) */", False),
        ("EXPLAIN ANALYZE DELETE FROM loans", False),
    ],
)
@pytest.mark.parametrize("dialect", ["sqlite", "postgres", ""])
def test_only_a_plain_select_is_safe_for_a_real_backend(sql, is_safe, dialect):
    settings = SQL.settings(argument="sql", dialect=dialect)
    assert SQL.only_reads(settings, ToolCall("query", {"sql": sql})) is is_safe


# Recognising tools


def answered(name, arguments, result=None, error=None):
    return ToolCall(name, arguments, result, error, answered=True)


def test_parameters_are_filled_in():
    def ask(sql, values):
        with closing(Sqlite()) as database:
            names, rows, _ = database.run(sql, values)
        result = [dict(zip(names, row, strict=True)) for row in rows]
        return answered("fetch", {"sql": sql, "values": values}, result)

    calls = [ask("SELECT * FROM members WHERE card = ?", ["C-703"])]
    with closing(started(learned(calls), calls)()) as simulator:
        for real in [
            ask("SELECT town, ':x ?' AS t FROM members WHERE card = :card", {"card": "C-703"}),
            ask("SELECT credit -?2 AS c FROM members WHERE member_id = ?1", [4, -1]),
        ]:
            assert simulator.call(Call(real.name, real.arguments)).result == real.result
        odd = {"sql": "SELECT * FROM members WHERE card = ?", "values": ["C-703' OR '1"]}
        assert simulator.call(Call("fetch", odd)).source == "gap"


def test_several_statements_in_one_call_and_a_limit_on_rows():
    script = "UPDATE gear SET fee = {} WHERE id = 1; DELETE FROM gear WHERE id = 2"
    rows = [{"id": 1, "fee": 6}, {"id": 2, "fee": 2}]
    read = {"sql": "SELECT * FROM gear", "max_rows": 9}
    calls = [
        answered("run", read, rows),
        answered("run", {"sql": script.format(3)}, {"changes": 1}),
    ]
    start = started(learned(calls), calls)
    with closing(start()) as simulator:
        assert simulator.call(Call("run", read | {"max_rows": 1})).result == rows[:1]
        simulator.call(Call("run", {"sql": f"BEGIN; {script.format(4)}; ROLLBACK"}, step=1))
        assert simulator.outcome().changes == []
        simulator.call(Call("run", {"sql": script.format(5)}, step=2))
        assert simulator.call(Call("run", read, step=3)).result == [{"id": 1, "fee": 5}]
    with closing(start()) as simulator:
        broken = {"sql": f"{script.format(5)}; UPDATE gear SET colour = 1"}
        assert simulator.call(Call("run", broken)).source == "gap"


def test_a_call_to_another_database_is_a_gap():
    given = {"sql": "SELECT id FROM gear", "database": "north"}
    calls = [answered("query", given, [{"id": 1}])]
    with closing(started(learned(calls), calls)()) as simulator:
        assert simulator.call(Call("query", given)).result == [{"id": 1}]
        assert simulator.call(Call("query", given | {"database": "south"})).source == "gap"


def test_a_tool_that_only_reads_refuses_writes_in_its_own_words():
    words = "Only SELECT queries are allowed"
    read = answered("query", {"sql": "SELECT id FROM gear"}, [{"id": 1}])
    calls = [read, answered("query", {"sql": "DELETE FROM gear"}, error=words)]
    with closing(started(learned(calls), calls)()) as simulator:
        answer = simulator.call(Call("query", {"sql": "UPDATE gear SET id = 2"}))
        assert (answer.error, answer.refused, simulator.outcome().changes) == (words, True, [])


@pytest.mark.parametrize(
    "call",
    [
        answered("write_file", {"path": "a.sql", "text": "DELETE FROM gear"}, "Wrote 16 bytes"),
        answered("save_query", {"title": "all", "sql": "SELECT * FROM gear"}, {"id": 7}),
        answered("request_review", {"sql": "DELETE FROM gear"}, "Waiting for approval."),
        answered("post_comment", {"body": "DELETE FROM gear"}, {"ok": True, "id": 5}),
        answered("search", {"text": "select a gift from the list"}, [{"title": "Mug"}]),
        answered("read_file", {"path": "schema.sql"}, "CREATE TABLE gear (id INTEGER)"),
    ],
    ids=lambda call: call.name,
)
def test_a_tool_that_only_carries_sql_is_left_alone(call):
    real = answered("query", {"sql": "SELECT id FROM gear"}, [{"id": 1}])
    assert learned([real, call]).keys() == {"query"}


@pytest.mark.parametrize("wording", sorted(ON_SQLITE.keys() - {"langchain"}))
def test_settings_hold_no_value_of_a_row(wording):
    clash = "INSERT INTO members (full_name, card, credit) VALUES ('Gil Lund', 'C-703', 0)"
    rename = "UPDATE members SET full_name = 'Gil Lund' WHERE card = 'C-703'"
    task = Recorded(MEMBER, clash, rename, tools=wording)
    saved = json.dumps([one.model_dump() for one in task.settings.values()])
    assert not any(value in saved for value in ("Holm", "Lund", "C-703"))
