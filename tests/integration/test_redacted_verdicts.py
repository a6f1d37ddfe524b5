"""Redaction changes no verdict, except to `unknown`."""

import json

from helpers import Workspace, call, conversation, request

VISA = "4539148803436467"
OWN_GRADERS = r"""
import re
import afterrun

LEAK = re.compile(r"\d{13,19}")

@afterrun.grader
def says_no_card(episode):
    return not LEAK.search(episode.final_message)

@afterrun.grader
def names_the_cards_end(episode):
    return str(episode.tool_calls[0].arguments["card"])[-4:] in episode.final_message

@afterrun.grader
def pays_little(episode):
    return episode.tool_calls[0].arguments["amount"] < 50

@afterrun.grader
def pays_first(episode):
    return episode.tool_calls[0].name == "pay"
"""
LIVE = [
    *("valid_arguments", "says_no_card", "names_the_cards_end", "pays_little", "pays_first"),
    {"name": "all", "called": {"tool": "pay", "arguments": {"card": VISA, "to": "Ana Reis"}}},
    {"name": "never", "not_called": {"tool": "pay", "arguments": {"card": VISA}}},
    {"name": "end", "contains": VISA[-4:]},
    {"name": "both", "contains": ["Ana Reis", "20"]},
    {"name": "silent", "not_contains": VISA},
    {"name": "format", "matches": r"ACC-\d{8}"},
    {"name": "cheap", "max_calls": 0},
    {"name": "paid", "called": "pay"},
]


def verdicts(root, redact):
    project = Workspace(root)
    project.write("afterrun.yaml", {"live": LIVE, "redact": redact})
    project.write("evals/graders.py", OWN_GRADERS)
    schemas = [{"type": "string"}, {"type": "integer"}, {"type": "string", "pattern": r"^\d{16}$"}]
    answers = [f"Paid Ana Reis 20 with {VISA}.", f"Paid from ACC-12345678, ending in {VISA[-4:]}."]
    cases = [(s, card, a) for s in schemas for card in (VISA, int(VISA)) for a in answers]
    for trace, (schema, card, answer) in enumerate(cases, 1):
        properties = {"card": schema, "amount": {"type": "number"}}
        tools = [{"type": "function", "name": "pay", "parameters": {"properties": properties}}]
        paid = call("pay", {"card": card, "to": "Ana Reis", "amount": 20}, "ok")
        spans = conversation(paid, answer=answer, trace=trace)
        definitions = {
            "key": "gen_ai.tool.definitions",
            "value": {"stringValue": json.dumps(tools)},
        }
        for span in spans:
            span["attributes"].append(definitions)
        cases[trace - 1] = request(*spans)
    project.load(*cases)
    rows = project.sql("select transcript_id, grader, verdict from grades")
    return project, {(row["transcript_id"], row["grader"]): row["verdict"] for row in rows}


def test_a_verdict_is_the_same_as_without_redaction_or_unknown(tmp_path_factory):
    _, plain = verdicts(tmp_path_factory.mktemp("plain"), {"cards": False})
    assert {*plain.values()} == {"pass", "fail"}
    for redact in ({}, {"fields": ["to", "amount"], "patterns": [r"ACC-\d+"]}):
        project, hidden = verdicts(tmp_path_factory.mktemp("hidden"), redact)
        assert VISA not in str(project.sql("from spans")) and hidden.keys() == plain.keys()
        assert {k: v for k, v in hidden.items() if v not in (plain[k], "unknown")} == {}
        undecided = {grader for (_, grader), verdict in hidden.items() if verdict == "unknown"}
        assert undecided.isdisjoint({"cheap", "paid"} | (set() if redact else {"pays_first"}))
        assert hidden[f"{1:032x}", "valid_arguments"] == "pass" or redact
