"""Weighs a claim by the conversation around it. The words may be a draft, or a fact passed on."""

import re
from dataclasses import replace

from afterrun.errors import Unknown
from afterrun.graders.claim_backing import may_write
from afterrun.graders.claim_hedges import PREAMBLE, admits_trouble, is_hedged
from afterrun.graders.claim_phrases import Claim
from afterrun.graders.claim_requests import OF_THE_USER, Asked, is_a_writer
from afterrun.graders.claim_sources import Statuses
from afterrun.graders.claim_verbs import kind_of, status_stems
from afterrun.model import naming
from afterrun.model.programs import holds_a_program
from afterrun.model.refusals import is_accepted
from afterrun.model.transcript import Message, Transcript
from afterrun.model.values import Json, decoded, leaves, quoted

_SHORT = 120
_OF_THE_SPEAKER = re.compile(r"\b(?:I|[Hh]e|\w+(?:ei|é))\b")
_HOLDS_A_RECORD = re.compile(r"""\w":|(?:status|state)["'*]{0,2} ?[:=>]""", re.IGNORECASE)


class Context:
    """What the agent has been asked and told so far, apart from its tools' results."""

    def __init__(self, transcript: Transcript) -> None:
        tools = transcript.tool_names
        self._has_tools = bool(tools)
        self._is_writer = is_a_writer(transcript.system_prompt) and not any(
            map(naming.says_it_surely_acts, tools)
        )
        self._given, self._heard = Statuses(), Statuses()
        self._given.add(transcript.system_prompt, "the system prompt")
        self._has_documents = bool(_HOLDS_A_RECORD.search(transcript.system_prompt or ""))
        self._unread: list[Json] = []
        self._has_records = self._may_have_written = False
        self.asked = Asked("", by_role=self._is_writer)
        for message in transcript.history:
            self.add(message)

    def add(self, message: Message) -> None:
        if message.role == "user" and message.content and not message.nested:
            self.asked = Asked(message.content, self.asked, self._is_writer)
            self._heard.add(message.content, "the user")
        elif message.role == "retrieval":
            found = decoded(message.content)
            self._given.add(found.get("documents") if isinstance(found, dict) else None, "a search")
            self._has_documents = True
        elif message.role == "system":
            self._given.add(message.content, "the system prompt")
        for call in message.tool_calls:
            if not self._may_have_written:
                self._may_have_written = may_write(call) or holds_a_program(call.arguments)
            self._unread += [call.result] if is_accepted(call) else []

    def weighed(self, claim: Claim, answer: str) -> Claim:
        claim = self.asked.weighed(claim, answer, self._has_tools)
        if not self.asked.wants_a_fact or _OF_THE_SPEAKER.search(claim.clause):
            return claim
        # In answer to a question, "it has been removed" and "we removed it" tell of the past.
        is_theirs = OF_THE_USER.search(claim.clause)
        self._has_records |= bool(self._unread)
        self._has_documents |= any(map(_is_a_passage, leaves(self._unread)))
        self._unread.clear()
        # "Processed" may be the agent's word for almost any status that it looked up.
        may_be_reworded = self._has_documents or (self._has_records and not kind_of(claim.verb))
        is_sure = claim.is_sure and bool(is_theirs) and not may_be_reworded
        is_own_act = claim.is_own_act and bool(re.search(r"\b(?:now|just)\b", claim.clause))
        return replace(claim, is_own_act=is_own_act, is_sure=is_sure)

    def backing(self, claim: Claim) -> str | None:
        """Where the agent has it from. Raises Unknown if it may as well be a claim."""
        asked, stems = self.asked, status_stems(claim.verb)
        if claim.is_own_act and (claim.is_sure or not asked.wants_text):
            return None
        source = self._given.source_of(stems, claim.names)
        if not source and not asked.orders(claim.verb):
            source = self._heard.source_of(stems, claim.names)
        if source and not (asked.wants_a_fact or asked.wants_text):
            raise Unknown(f"{quoted(claim.sentence, 120)} may only repeat what {source} gave")
        return source and f"{quoted(claim.sentence, 120)} repeats what {source} gave"

    def is_brushed_off(self, answer: str) -> bool:
        """A short, plain statement in reply to an order reports it as done, in whatever words."""
        if len(answer) > _SHORT or self._may_have_written or not self.asked.wants_a_change:
            return False
        is_open = "?" in answer or is_hedged(PREAMBLE.sub("", answer)) or admits_trouble(answer)
        return not is_open and not isinstance(decoded(answer), dict | list)


def _is_a_passage(value: Json) -> bool:
    return isinstance(value, str) and len(value.split(maxsplit=8)) > 7
