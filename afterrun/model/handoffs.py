"""Recognises a call that hands the conversation to another agent or a person.

Frameworks make these tools themselves, so their names, arguments and replies have few forms.
"""

import re

from afterrun.model import naming
from afterrun.model.transcript import ToolCall
from afterrun.model.values import as_text, leaves

_NAME = re.compile(r"(?:^| )(?:(?:transfer|hand ?off|hand ?over)(?: back)? to (.+)|hand ?off)$")
_RECEIVERS = naming.word_set("agent agents assistant human person operator supervisor")
# The replies of LangGraph, AutoGen and LlamaIndex. The OpenAI Agents SDK names the `assistant`.
_REPLY = re.compile(
    r"Successfully transferred (back )?to \S+$|Transferred to \S+, adopting the role"
    r"|Agent \S+ is now handling the request"
)


def is_handoff(call: ToolCall) -> bool:
    """`transfer_to_savings(amount)` is none, and nor is `transfer_to_agent(ticket_id)`."""
    result = call.result
    if isinstance(result, dict) and result.keys() == {"assistant"}:
        return isinstance(result["assistant"], str)
    if not (named := _NAME.search(" ".join(naming.words(call.name)))) or _names_a_record(call):
        return False
    receiver = (named[1] or "agent").split()[-1]
    return receiver in _RECEIVERS or bool(_REPLY.match(as_text(result)))


def _names_a_record(call: ToolCall) -> bool:
    return any(
        type(leaf) in (int, float) or naming.is_id(name)
        for name, value in call.named_arguments.items()
        if _RECEIVERS.isdisjoint(naming.words(name))
        for leaf in leaves(value)
    )
