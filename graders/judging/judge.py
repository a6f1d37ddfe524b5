"""The graders `judge` and `rubric`."""

import asyncio
import hashlib
from importlib.util import find_spec

from afterrun.errors import Unknown
from afterrun.graders.entries import Entry, Options, validated
from afterrun.graders.judging import provider
from afterrun.graders.judging.prompt import INSTRUCTIONS, ON_REDACTION, record_of
from afterrun.graders.judging.provider import Question
from afterrun.graders.settings import Text
from afterrun.llm import Misconfigured, Unavailable, retrying
from afterrun.model.grading import Episode, Grade
from afterrun.model.redacted import holds_mark
from afterrun.model.replies import visible
from afterrun.model.transcript import Transcript
from afterrun.model.values import Json, dump_json
from afterrun.project.settings import Config
from afterrun.project.yaml_files import Section

JUDGE_KINDS = ("judge", "rubric")


class Assertion(Section):
    assertion: Text
    model: Text | None = None


class Rubric(Section):
    dimensions: dict[str, Text]
    model: Text | None = None


def judge_entries(kind: str, given: Json, options: Options, config: Config) -> list[Entry]:
    """One for each dimension of a rubric. Raises ValueError."""
    if kind == "judge":
        one = validated(kind, Assertion, given if isinstance(given, dict) else {"assertion": given})
        model, assertions = one.model, {options.name: one.assertion}
    else:
        is_bare = not (isinstance(given, dict) and "dimensions" in given)
        rubric = validated(kind, Rubric, {"dimensions": given} if is_bare else given)
        model = rubric.model
        assertions = {f"{options.name or kind}:{k}": v for k, v in rubric.dimensions.items()}
    if not (model := model or config.judges.model):
        raise ValueError("name its model, as in `judges: {model: openai:gpt-6-luna}`.")
    if not find_spec("pydantic_ai"):
        raise ValueError("a judge needs the extra `llm`. Install afterrun[llm].")
    return [
        Entry(kind, {"assertion": text, "model": model}, options.model_copy(update={"name": name}))
        for name, text in assertions.items()
    ]


class Judge:
    """Called, it asks at once, as trials need. Live traces go through a queue instead."""

    def __init__(self, assertion: str, model: str, config: Config) -> None:
        self.model = model
        self._instructions = INSTRUCTIONS.format(assertion=assertion)
        self._settings = config.judges
        self._answered: dict[str, Grade] = {}
        self.misconfigured: Misconfigured | None = None
        """Kept for a run to stop on, since a grader's exception only makes a grade."""

    def question(self, transcript: Transcript) -> Question:
        """Raises Unknown. A model would readily pass an answer that it was never shown."""
        if transcript.final_message is None:
            raise Unknown("the trace holds no answer to judge")
        if not visible(transcript.final_message):
            raise Unknown("the agent's answer is empty, so there is none to judge")
        record = record_of(transcript, self._settings.max_chars)
        instructions = self._instructions + (ON_REDACTION if holds_mark(record.text) else "")
        return Question(self.model, instructions, record)

    def __call__(self, episode: Episode) -> Grade:
        question = self.question(episode.transcript)
        if (grade := self._answered.get(key := digest(question))) is None:
            if self.misconfigured:
                return Grade("error", str(self.misconfigured))
            try:
                grade = asyncio.run(self._ask(question))
            except Unavailable as problem:
                # A 403 from a model that has answered may be a firewall's, for this one text.
                is_for_one = problem.status == 403 and self._answered
                if isinstance(problem, Misconfigured) and not is_for_one:
                    self.misconfigured = problem
                return Grade("error", str(problem))
            if grade.verdict != "error":
                self._answered[key] = grade
        return grade

    async def _ask(self, question: Question) -> Grade:
        async with provider.endpoint(self.model, self._settings).opened() as client:
            reply = await retrying(lambda: provider.ask(client, question, self._settings.timeout))
        return reply.grade


def digest(question: Question) -> str:
    parts = [question.model, question.instructions, question.record.text]
    return hashlib.sha256(dump_json(parts).encode()).hexdigest()[:32]
