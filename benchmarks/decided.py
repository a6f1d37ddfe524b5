"""How many real runs the default graders decide, next to another version of Afterrun.

    python benchmarks/decided.py FOLDER --against PATH/TO/afterrun

The folder holds chat logs as `*.jsonl.gz`. A grader decides a run if it says pass or fail.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

DECIDED = ("pass", "fail")
QUERY = "SELECT transcript_id, grader, verdict, reason FROM grades"


def chat_log(path):
    """Return the file's runs as a chat log to import.

    The runs get the tools' schemas that a `tools.json` beside the file lists under the start of the
    file's name, if there are any.
    """
    listed = path.with_name("tools.json")
    schemas = json.loads(listed.read_text()) if listed.exists() else {}
    tools = next((tools for name, tools in schemas.items() if path.name.startswith(name)), [])
    with gzip.open(path, "rt", encoding="utf-8") as file:
        runs = [run for run in map(json.loads, file) if run["messages"]]
    lines = (
        {"id": f"run-{n}", "messages": r["messages"], "tools": tools} for n, r in enumerate(runs)
    )
    return "\n".join(map(json.dumps, lines))


def grades(program, log, learn):
    steps = [["import", "runs.jsonl"], *([["tools", "learn"], ["grade"]] if learn else [])]
    with tempfile.TemporaryDirectory() as project:
        Path(project, "runs.jsonl").write_text(log)
        for step in [*steps, ["sql", QUERY, "--format", "json"]]:
            done = subprocess.run([*program, *step], cwd=project, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
    return {(row["grader"], row["transcript_id"]): row for row in json.loads(done.stdout)}


def report(name, before, after, shown):
    for grader in sorted({grader for grader, _ in before}):
        pairs = [(row, after[key]) for key, row in sorted(before.items()) if key[0] == grader]
        then, now = (sum(pair[side]["verdict"] in DECIDED for pair in pairs) for side in (0, 1))
        flipped = [(old, new) for old, new in pairs if old["verdict"] != new["verdict"]]
        flips = Counter(f"{old['verdict']} to {new['verdict']}" for old, new in flipped)
        share = f"{now / then:.1%}" if then else "-"
        changes = ", ".join(f"{count} {flip}" for flip, count in flips.most_common())
        print(f"{name:28} {grader:21} {len(pairs):5} {then:7} {now:5} {share:>7}  {changes}")
        for old, new in flipped[:shown]:
            print(
                f"    {new['transcript_id']} {old['verdict']} to {new['verdict']}: {new['reason']}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--against", type=Path, required=True, help="the other `afterrun` command")
    parser.add_argument("--learn", action="store_true", help="learn tool rules before grading")
    parser.add_argument("--flips", type=int, default=0, help="show so many changed verdicts")
    options = parser.parse_args()
    print(f"{'':28} {'grader':21}  runs  before   now    kept  changes")
    for path in sorted(options.folder.glob("*.jsonl.gz")):
        log = chat_log(path)
        before = grades([options.against.absolute()], log, options.learn)
        after = grades([sys.executable, "-m", "afterrun"], log, options.learn)
        report(path.name.removesuffix(".jsonl.gz"), before, after, options.flips)


if __name__ == "__main__":
    main()
