"""How well promoted environments answer runs that they never saw.

    python benchmarks/fidelity.py FOLDER...

The folders hold the chat logs that docs/reference/fidelity.md names. Any other `*.jsonl.gz` in them
whose lines have `gold_actions` is measured as a set of its own. A set's declared tools are in
`SET.tools.json` beside it, or in `tools.json` under the start of its file's name.
"""

import argparse
import gzip
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import afterrun
from afterrun.collector.conversation import as_messages
from afterrun.collector.messages import read_messages
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import calls_in
from afterrun.model.values import same
from afterrun.replay.simulators.records.simulator import FIDELITIES, differences, fidelity

DOMAINS = {
    "retail": ("tau2-retail-gpt-4.1-mini.jsonl.gz", "tau2-retail-*.jsonl.gz"),
    "airline": ("tau1-airline-gpt-4o.jsonl.gz", "tau1-airline-*.jsonl.gz"),
}


def read_runs(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def calls_of(run):
    calls = calls_in(as_messages(read_messages(run["messages"])))
    return [call for call in calls if call.answered and isinstance(call.arguments, dict)]


def command(project, *words):
    done = subprocess.run(
        [sys.executable, "-m", "afterrun", *words, "--format", "json"],
        cwd=project,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def declared_tools(path):
    """Return the tools that were declared to the agent of a file's runs, if the data has them."""
    own = path.with_name(path.name.replace(".jsonl.gz", ".tools.json"))
    if own.exists():
        return json.loads(own.read_text(encoding="utf-8"))
    shared = path.with_name("tools.json")
    by_domain = json.loads(shared.read_text(encoding="utf-8")) if shared.exists() else {}
    return next((tools for name, tools in by_domain.items() if path.name.startswith(name)), [])


def store(project, runs, tools):
    """Import the runs into a new project, learn tool rules from them, and return their ids.

    The learner sees the messages and the declared tools, but no gold actions and no verdicts.
    """
    project.mkdir(parents=True)
    (project / "afterrun.yaml").touch()
    lines = [
        {"id": f"task-{run['task_id']}.", "messages": run["messages"], "tools": tools}
        for run in runs
    ]
    (project / "runs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command(project, "import", "runs.jsonl")
    command(project, "tools", "learn")
    return [line["id"] for line in lines]


class Scores:
    def __init__(self):
        self.answers, self.verdicts, self.clean_runs = Counter(), Counter(), 0
        self.causes = defaultdict(Counter)

    def add(self, kinds, verdict, db_match):
        db_match = bool(db_match)  # null where the run broke off, which its source scores as 0
        self.answers.update(kinds)
        self.clean_runs += not {"gap", "wrong"} & set(kinds)
        self.verdicts[
            "undecided" if verdict is None else "agrees" if verdict == db_match else "disagrees"
        ] += 1

    def column(self):
        runs, answers = self.verdicts.total(), self.answers.total()
        return {
            **{
                f"verdict {k}": self.verdicts[k] / runs
                for k in ("agrees", "disagrees", "undecided")
            },
            **{f"answers {kind}": self.answers[kind] / answers for kind in FIDELITIES},
            "runs with no gap and no wrong answer": self.clean_runs / runs,
        }


def score_environment(scores, task, run):
    """Score an environment's answers to a run's calls, and its verdict against the gold actions."""
    environment, gold, kinds = task.environment(), task.environment(), []
    for call in calls_of(run):
        answer = environment.call(call.name, call.arguments)
        kinds.append(fidelity(answer, call))
        if kinds[-1] in ("gap", "wrong"):
            scores.causes[kinds[-1]][f"{call.name}: {cause_of(answer, call)}"] += 1
    for action in run["gold_actions"]:
        gold.call(action["name"], action["kwargs"])
    scores.add(kinds, environment.outcome.same_as(gold.outcome), run["db_match"])


def cause_of(answer, call):
    if answer.source == "gap":
        reason = answer.error.partition("\n")[0].rpartition("): ")[2]
        return reason.partition(" ")[2][:60] if " was " in reason[:40] else reason[:60]
    if not differences(answer, call):
        return "too much estimated"
    if is_refusal(call):
        return f"really refused: {str(call.result)[7:45]}"
    return (
        f"refused: {answer.result}"[:50]
        if str(answer.result).startswith("Error")
        else "a field differs"
    )


def score_recordings(scores, recorded, run, writers):
    """Score the baseline, which only replays recordings.

    A call gets the first recorded answer to the same call, preferring the task's own. The verdict
    compares the run's accepted writes with those of the gold actions.
    """

    def replayed(name, arguments):
        return next((c for c in recorded if c.name == name and same(c.arguments, arguments)), None)

    def writes(calls):
        found = [replayed(*call) for call in calls if call[0] in writers]
        return None if None in found else {id(call) for call in found if not is_refusal(call)}

    calls = calls_of(run)
    found = [replayed(call.name, call.arguments) for call in calls]
    kinds = [
        "gap" if not old else "exact" if same(old.result, call.result) else "wrong"
        for old, call in zip(found, calls, strict=True)
    ]
    mine = writes((call.name, call.arguments) for call in calls)
    gold = writes((action["name"], action["kwargs"]) for action in run["gold_actions"])
    scores.add(kinds, None if None in (mine, gold) else mine == gold, run["db_match"])


def sets_in(folders):
    """Map each set's name to the file whose first trials are stored, and to all of its files."""
    paths = sorted(path for folder in folders for path in folder.glob("*.jsonl.gz"))
    found = {}
    for path in paths:
        named = [name for name, (_, pattern) in DOMAINS.items() if path.match(pattern)]
        name = named[0] if named else path.name.split(".")[0]
        stored = path.with_name(DOMAINS[name][0]) if named else path
        found.setdefault(name, (stored, []))[1].append(path)
    return found


class Measurement:
    """The scores of the baseline, of Afterrun, and of Afterrun on the stored runs themselves."""

    def __init__(self):
        self.baseline, self.ours, self.own, self.sizes = Scores(), Scores(), Scores(), []

    def add(self, project, stored, others, tools):
        """Store and promote some runs in a new project, and score their tasks' other runs."""
        ids = store(project, stored.values(), tools)
        promoted = command(project, "promote", *ids, "--raw", "--keep-duplicates")
        tasks = {
            key: afterrun.load_task(one["path"]) for key, one in zip(stored, promoted, strict=True)
        }
        rules = next(iter(tasks.values())).rules
        writers = {
            rules.real_tool(name)
            for name, rule in rules.tools.items()
            if rule.written_table or not rule.verb
        }
        recorded = {key: calls_of(run) for key, run in stored.items()}
        pool = [call for calls in recorded.values() for call in calls]
        for run in others:
            if run["task_id"] in stored:
                score_recordings(self.baseline, recorded[run["task_id"]] + pool, run, writers)
                score_environment(self.ours, tasks[run["task_id"]], run)
        for key, run in stored.items():
            score_environment(self.own, tasks[key], run)
        self.sizes += [Path(one["path"]).stat().st_size // 1024 for one in promoted]

    def show(self, title, with_causes):
        ours, sizes = self.ours, sorted(self.sizes)
        print(f"\n{title}: {ours.verdicts.total()} runs, {ours.answers.total()} answers")
        print(f"task files: median {sizes[len(sizes) // 2]} KiB, largest {sizes[-1]} KiB")
        print(f"{'':38} recordings  afterrun  own runs")
        for row in ours.column():
            columns = (self.baseline, ours, self.own)
            print(f"{row:38}", *(f"{one.column()[row]:9.1%}" for one in columns), flush=True)
        for kind, causes in ours.causes.items() if with_causes else ():
            lines = (f"{n:5} {cause}" for cause, n in causes.most_common(12))
            print(f"commonest causes of {kind}:", *lines, sep="\n")


def samples_of(stored, size, count):
    """Return seeded samples of the stored runs. No run comes twice until all have been used."""
    keys, chance = [], random.Random(size)
    for _ in range(count):
        if len(keys) < size:
            keys = chance.sample(list(stored), len(stored))
        yield {key: stored[key] for key in keys[:size]}
        del keys[:size]


def measure(name, stored_file, paths, folder, options):
    stored, others, tools = {}, [], declared_tools(stored_file)
    for path in paths:
        for run in read_runs(path):
            if path == stored_file and run["trial"] == 0:
                stored[run["task_id"]] = run
            else:
                others.append(run)
    if not others:
        store(folder / name, stored.values(), tools)
        print(f"\n{name}, through `tools check`", flush=True)
        check = [sys.executable, "-m", "afterrun", "tools", "check"]
        subprocess.run(check, cwd=folder / name, check=True)
    elif not options.stored:
        measurement = Measurement()
        measurement.add(folder / name, stored, others, tools)
        measurement.show(name, options.causes)
    else:
        for size in options.stored:
            measurement, count = Measurement(), options.samples or -(-len(stored) // size)
            for number, sample in enumerate(samples_of(stored, size, count)):
                measurement.add(folder / f"{name}-{size}-{number}", sample, others, tools)
            measurement.show(f"{name}, {count} samples of {size} stored", options.causes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", metavar="SET")
    parser.add_argument("--causes", action="store_true", help="list why answers were not right")
    parser.add_argument("--keep", type=Path, help="a folder to leave the projects in")
    parser.add_argument(
        "--stored", type=int, nargs="+", metavar="N", help="store only N conversations at a time"
    )
    parser.add_argument(
        "--samples",
        type=int,
        metavar="N",
        help="how many samples --stored takes (default: as many as hold every task once)",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sets = sets_in(options.folders)
        for name in options.only or sets:
            measure(name, *sets[name], options.keep or Path(scratch), options)


if __name__ == "__main__":
    main()
