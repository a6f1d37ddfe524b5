"""The graders `judge` and `rubric`."""

import asyncio
import hashlib
from importlib.util import find_spec

from afterrun.errors import Unknown
from afterrun.graders.entries import Entry, Options, validated
from afterrun.graders.judging import provider
from afterrun.graders.judging.prompt import INSTRUCTIONS, record_of
from afterrun.graders.judging.provider import Misconfigured, Question, Unavailable
from afterrun.graders.settings import Text
from afterrun.model.grading import Episode, Grade
from afterrun.model.transcript import Transcript
from afterrun.model.values import Json, dump_json
from afterrun.project import Config
from afterrun.yaml_files import Section

JUDGE_KINDS = ("judge", "rubric")
_TRIES = 4
_LONGEST_WAIT = 60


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
        self.fingerprint = dump_json([model, self._instructions, self._settings.max_chars])
        self._answered: dict[str, Grade] = {}

    def question(self, transcript: Transcript) -> Question:
        """Raises Unknown."""
        if not any(
            m.content or any(c.arguments for c in m.tool_calls) for m in transcript.messages
        ):
            raise Unknown("the trace holds no text to judge")
        record = record_of(transcript, self._settings.max_chars)
        return Question(self.model, self._instructions, record)

    def __call__(self, episode: Episode) -> Grade:
        question = self.question(episode.transcript)
        if (grade := self._answered.get(key := digest(question))) is None:
            try:
                grade = asyncio.run(self._ask(question))
            except Unavailable as problem:
                return Grade("error", str(problem))
            if grade.verdict != "error":
                self._answered[key] = grade
        return grade

    async def _ask(self, question: Question) -> Grade:
        async with provider.opened(self.model, self._settings) as model:
            for attempt in range(_TRIES - 1):
                try:
                    return (await provider.ask(model, question, self._settings.timeout)).grade
                except Unavailable as problem:
                    wait = problem.retry_after or 2**attempt / 2
                    if isinstance(problem, Misconfigured) or wait > _LONGEST_WAIT:
                        raise
                    await asyncio.sleep(wait)
            return (await provider.ask(model, question, self._settings.timeout)).grade


def digest(question: Question) -> str:
    parts = [question.model, question.instructions, question.record.text]
    return hashlib.sha256(dump_json(parts).encode()).hexdigest()[:32]
