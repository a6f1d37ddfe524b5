"""The plainest awk programs: one rule that selects lines and prints them or their fields."""

import operator
import re

from afterrun.replay.simulators.files.shell.patterns import MAX_MATCH_SECONDS, compiled, translate
from afterrun.replay.simulators.files.shell.process import Process, read_options
from afterrun.replay.simulators.files.shell.script import Unsupported
from afterrun.replay.simulators.files.texts import lines_of

_ITEM = r'\$(?:\d{1,4}|NF)|NR|NF|"[^"\\]*"|,'
_TEST = r"(NR|NF) *(==|!=|<=|>=|<|>) *(\d{1,9})|(!?)/((?:[^/\\{]|\\[^\w{<>])+)/"
_RULE = re.compile(rf"([^{{]*+)(?:\{{ *print\b((?: *(?:{_ITEM}))*+) *;? *\}} *)?")
_COMPARISONS = dict(zip("== != <= >= < >".split(), "eq ne le ge lt gt".split(), strict=True))  # noqa: SIM905


def _read_rule(args: list[str]) -> tuple[list[re.Match[str]], list[str], str, list[str]]:
    """Return the tests, what is printed, the separator and the files, or raise Unsupported."""
    options = read_options("awk", args, "F=", in_order=True)
    program, *paths = options.operands or [""]
    separator = options.get("F", " ").replace("\\t", "\t")
    rule = _RULE.fullmatch(program) if program.strip() and "\0" not in program else None
    texts = rule[1].split("&&") if rule and rule[1].strip() else []
    tests = [test for text in texts if (test := re.fullmatch(_TEST, text.strip()))]
    if not rule or len(tests) < len(texts) or len(separator) != 1 or "=" in "".join(paths):
        raise Unsupported("this awk program is not implemented")
    return tests, re.findall(_ITEM, rule[2] or "") or ["$0"], separator, paths


def awk(process: Process) -> None:
    tests, items, separator, paths = _read_rule(process.args)
    lines = [line for _, text in process.inputs(paths) for line in lines_of(text)]
    if process.status:
        raise Unsupported("awks differ on a file that is missing")
    if "NR" in items or any(test[1] == "NR" for test in tests):
        process.needs_order()
    for at, line in enumerate(lines, 1):
        process.host.budget.step()
        fields = re.findall(r"[^ \t]+", line) if separator == " " else line.split(separator)
        fields = fields if line else []
        counts = {"NR": at, "NF": len(fields)}
        if all(_holds(test, line, counts) for test in tests):
            for item in items:
                process.write(_value(item, [line, *fields], counts))
            process.write("\n")


def _holds(test: re.Match[str], line: str, counts: dict[str, int]) -> bool:
    if test[1]:
        return bool(getattr(operator, _COMPARISONS[test[2]])(counts[test[1]], int(test[3])))
    pattern = compiled(translate(test[5], "extended"), longest=False)
    return bool(pattern.search(line, timeout=MAX_MATCH_SECONDS)) != bool(test[4])


def _value(item: str, fields: list[str], counts: dict[str, int]) -> str:
    if item[0] == "$":
        at = counts["NF"] if item == "$NF" else int(item[1:])
        return fields[at] if at < len(fields) else ""
    return " " if item == "," else str(counts.get(item, item[1:-1]))
