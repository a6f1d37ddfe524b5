"""What redaction takes for a secret, and what `promote` leaves of personal data.

    python benchmarks/privacy.py [FOLDER]

FOLDER holds `runs/` and `backends/`, the chat logs that docs/reference/fidelity.md names.
"""

import argparse
import gzip
import json
import random
import re
import shutil
import string
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import afterrun
from afterrun.collector.redaction import Redactor
from afterrun.project.settings import Redaction
from afterrun.project.yaml_files import YamlFile

SETS = {
    "retail": "runs/tau2-retail-gpt-4.1-mini",
    "airline": "runs/tau1-airline-gpt-4o",
    "banking": "backends/agentdojo_banking",
    "workspace": "backends/agentdojo_workspace",
    **{name: f"backends/{name}" for name in ("sql", "mcp_memory", "mcp_filesystem", "files")},
    **{name: f"backends/{name}" for name in ("rest", "prose", "tracker_json")},
}
# These match the personal values in the sets, going by the sets' own schemas.
PERSONAL = [
    r'"(?:first_name|last_name|address1|address2|street|zip|dob)": ?"([^"]+)"',
    r'"name": ?"([^"]+)",\s+"(?:email"|entityType": "person)',
    r"email: \S+\s+name: ([^\n]+)",
    r"\b([A-Z]{2}\d{18,}|GB\d\d[A-Z]{4}\d{14})\b",
    r"\b([a-z][\w.]+@[\w.-]+\w)",
    r"\b([a-z]+_[a-z]+)_\d{4}\b",
]
WORD = re.compile(r"[^\W\d_]+|\d+")


def rates_of_redaction(count=50_000):
    draw = random.Random(1)

    def digits(size):
        return [draw.randrange(10 ** (size - 1), 10**size) for _ in range(count)]

    def sku():
        words = draw.choices(["TSHIRT", "Shoe", "mug", "BLK", "red", "XL", "v2", "500ml"], k=3)
        code = "".join(draw.choices(string.ascii_uppercase + string.digits, k=draw.randint(4, 18)))
        return "-".join(["sk", *words[: draw.randint(0, 3)], code])

    kinds = {
        "16 digits": digits(16),
        "18 digits": digits(18),
        "SKUs": [sku() for _ in range(count)],
    }
    places = {
        "in an id's field": lambda value: {"item_id": value},
        "after a noun": lambda value: f"Where is order {value}?",
        "bare": lambda value: f"It is {value}.",
    }
    for kind, values in kinds.items():
        for place, put in places.items():
            redactor = Redactor(Redaction(), b"key")
            taken = sum(redactor.value(put(value)) != put(value) for value in values)
            print(f"{kind:10} {place:17} {taken / count:7.2%} redacted")


def command(project, *words):
    words = [sys.executable, "-m", "afterrun", *words, "--format", "json"]
    done = subprocess.run(words, cwd=project, capture_output=True, text=True)
    return sys.exit(done.stderr) if done.returncode else json.loads(done.stdout)


def texts_in(value):
    if isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from texts_in(part)
    else:
        yield str(value).replace("\\n", "\n")


def text_of(promotion):
    document = YamlFile.read(Path(promotion["path"])).data
    return "\n".join(texts_in(document | {"harness": None}))  # the harness's name is a digest


def behaviour(promotion):
    """Return how a promoted task answers and grades its recorded calls, without the values."""
    task = afterrun.load_task(promotion["path"])
    environment = task.environment()
    answers = [environment.call(call.name, call.arguments) for call in task.recorded_calls]
    kinds = [
        (a.source, a.error is None, str(a.result).startswith("Error"), len(a.estimated))
        for a in answers
    ]
    return kinds, promotion["reproduced"], [grade["verdict"] for grade in promotion["grades"]]


def measure(name, runs, scratch, shown):
    raw, default = scratch / name / "raw", scratch / name / "default"
    raw.mkdir(parents=True)
    (raw / "afterrun.yaml").touch()
    lines = [{"id": f"t{n}.", "messages": run["messages"]} for n, run in enumerate(runs)]
    (raw / "runs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command(raw, "import", "runs.jsonl")
    command(raw, "tools", "learn")
    shutil.copytree(raw, default)
    words = ["promote", *(line["id"] for line in lines), "--keep-duplicates", "--unchanged"]
    pairs = list(zip(command(raw, *words, "--raw"), command(default, *words), strict=True))
    said = "\n".join(texts_in([line["messages"] for line in lines]))
    truth = {value for pattern in PERSONAL for value in re.findall(pattern, said)}
    personal_words = {word for value in truth for word in WORD.findall(value.lower())}
    held, left, others, alike = 0, Counter(), Counter(), 0
    for pair in pairs:
        before, after = map(text_of, pair)
        for value in (value for value in truth if value in before):
            whole = re.compile(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])")
            held += bool(whole.search(before))
            left[value] += bool(whole.search(before) and whole.search(after))
        gone = Counter(WORD.findall(before.lower())) - Counter(WORD.findall(after.lower()))
        others.update(word for word in gone if word not in personal_words)
        alike += behaviour(pair[0]) == behaviour(pair[1])
    rules = (default / "evals/tools.yaml").read_text()
    in_rules = [value for value in truth if re.search(rf"\b{re.escape(value)}\b", rules)]
    print(
        f"{name:20} {len(pairs):5} {held:8} {left.total():5} {others.total():11} {alike:6}"
        f" {len(in_rules):8}",
        flush=True,
    )
    if shown:
        print(
            f"  left: {(+left).most_common(40)}\n  others: {others.most_common(80)}\n  {in_rules}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--only", choices=SETS, action="append")
    parser.add_argument("--most", type=int, help="tasks of each set")
    parser.add_argument("--keep", type=Path, help="a folder to leave the projects in")
    options = parser.parse_args()
    if not options.folder:
        return rates_of_redaction()
    print(f"{'':20} tasks personal  left other words  alike in rules")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only or SETS:
            with gzip.open(options.folder / f"{SETS[name]}.jsonl.gz", "rt") as file:
                runs = [run for run in map(json.loads, file) if run["trial"] == 0]
            measure(name, runs[: options.most], options.keep or Path(scratch), bool(options.keep))
    return None


if __name__ == "__main__":
    main()
