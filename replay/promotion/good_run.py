"""`--like`: a good run of the same request, whose outcome a task then expects."""

from afterrun.errors import AfterrunError
from afterrun.model.refusals import is_accepted
from afterrun.model.transcript import Transcript, calls_in
from afterrun.model.values import Json
from afterrun.replay.promotion.gathered import Gathered
from afterrun.replay.promotion.turns import cut_at, turns_of
from afterrun.replay.world.scope import Setting
from afterrun.replay.world.seed import recover_seed


def reference_from(good: Transcript, turn: int | None, gathered: Gathered) -> dict[str, Json]:
    """Also adds what that run saw to the seed."""
    cut, rules = (
        cut_at(good, turn if turn and turn <= len(turns_of(good)[0]) else None),
        gathered.rules,
    )
    if not good.calls_known or not all(isinstance(call.arguments, dict) for call in cut.calls):
        raise AfterrunError(f"--like {good.id[:12]} does not show all of its calls. Name another.")
    seed = recover_seed(calls_in(cut.history), cut.calls, rules, Setting.of(good))
    if [*seed] and [*gathered.seed] and not any(found in gathered.seed for found in seed):
        raise AfterrunError(
            f"--like {good.id[:12]} is about other records, so its outcome cannot be this task's. "
            "Name a good run of the same request, or use --expect."
        )
    gathered.add_all(seed, good.id)
    for call in cut.calls:
        if rules[call.name].written_table:
            break
        if call.answered and not rules[call.name].table and not rules[call.name].has_reply:
            gathered.recordings.append(call)
    calls = [{call.name: call.arguments} for call in cut.calls if is_accepted(call)]
    return {"calls": calls} | ({"answer": good.final_message} if good.final_message else {})
