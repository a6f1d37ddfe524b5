"""One request to a judge's model. Retrying is left to the caller."""

from dataclasses import dataclass

from afterrun.graders.judging.prompt import Record
from afterrun.graders.judging.ruling import Ruling, grade_from
from afterrun.llm import Client, Endpoint, ModelError, Unavailable, cut_by
from afterrun.model.grading import Grade
from afterrun.model.values import quoted
from afterrun.project.settings import JudgeSettings

KEY = "AFTERRUN_JUDGE_KEY"
MOST_OUTPUT_TOKENS = 4096


@dataclass(frozen=True)
class Question:
    model: str
    instructions: str
    record: Record


@dataclass(frozen=True)
class Reply:
    grade: Grade
    input_tokens: int | None = None
    output_tokens: int | None = None


def endpoint(model: str, settings: JudgeSettings) -> Endpoint:
    return Endpoint(model, settings.base_url, KEY, "the judge")


async def ask(client: Client, question: Question, timeout: float) -> Reply:
    """Raises Unavailable."""
    settings = {"max_tokens": MOST_OUTPUT_TOKENS}
    try:
        response = await client.request_object(
            question.instructions, question.record.text, ("verdict", Ruling), settings, timeout
        )
    except Unavailable:
        raise
    except ModelError as problem:
        tokens = None if problem.billed else 0
        return Reply(Grade("error", str(problem)), tokens, tokens)
    calls, text = [call.args for call in response.tool_calls], response.text or ""
    if limit := cut_by(response):
        so_far = f": {quoted(calls[0] if calls else text)}" if calls or text else ""
        grade = Grade("error", f"the judge's reply was cut by {limit}{so_far}")
    else:
        grade = grade_from(calls, text, question.record)
    used = response.usage  # zero where the server reports nothing
    return Reply(grade, used.input_tokens or None, used.output_tokens or None)
