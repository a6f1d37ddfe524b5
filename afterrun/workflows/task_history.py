"""What the store knows that bears on tasks. With no store, that is nothing."""

from collections import defaultdict

from afterrun.client import connect, has_store, without_lake
from afterrun.model.values import Json
from afterrun.project.settings import Project
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.validate.history import Tally
from afterrun.service.operations import as_table
from afterrun.service.results import json_rows

_TALLIES = """
SELECT
    task_id, task_version,
    count(*) FILTER (status = 'pass') AS passed,
    count(*) FILTER (status = 'fail') AS failed,
    count(*) FILTER (status NOT IN ('pass', 'fail')) AS undecided
FROM trials LEFT JOIN transcripts ON id = transcript_id
WHERE task_version IS NOT NULL
GROUP BY task_id, task_version, run_id
ORDER BY max(started_at) DESC, run_id DESC
"""
_LATEST_RESULTS = """
SELECT result FROM tool_calls JOIN transcripts ON id = transcript_id
WHERE tool_calls.error IS NULL AND name IN ({tools})
ORDER BY started_at DESC LIMIT 2000
"""


def runs_by_task(project: Project) -> dict[tuple[str, str], list[Tally]]:
    """By a task's name and version, the newest run first."""
    runs = defaultdict(list)
    for row in _rows(project, _TALLIES):
        runs[row.pop("task_id"), row.pop("task_version")].append(Tally(**row))
    return runs


def records_read(project: Project, rules: Rules, table: str) -> list[Json]:
    """The latest answers of the tools that read the table."""
    readers = [tool.replace("'", "''") for tool, rule in rules.tools.items() if rule.reads == table]
    query = _LATEST_RESULTS.format(tools=", ".join(f"'{tool}'" for tool in readers))
    return [row["result"] for row in _rows(project, query)] if readers else []


def _rows(project: Project, query: str) -> list[dict[str, Json]]:
    if not has_store(project):
        return []
    with without_lake(project, "past runs and calls are left out"), connect(project) as service:
        return list(json_rows(as_table(service.query(query))))
    return []
