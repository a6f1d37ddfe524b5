"""History from a session's other traces, for a turn whose model was shown less of it."""

from collections import defaultdict

from afterrun.model.transcript import Message, Transcript, calls_in
from afterrun.store.transcripts import TranscriptStore

TURNS = 50


def share_history(
    fresh: list[Transcript], obsolete: list[str], store: TranscriptStore
) -> list[Transcript]:
    """Completes the fresh ones. Gives the stored turns after them whose history has grown."""
    turns = [t for t in fresh if t.session_id and t.started_at and t.source == "live"]
    if not turns:
        return []
    sessions: dict[tuple[str | None, str | None], list[Transcript]] = defaultdict(list)
    stored = [turn for turn in store.neighbours(turns, TURNS) if turn.id not in obsolete]
    for turn in sorted(turns + stored, key=lambda t: (t.started_at, t.id)):
        sessions[turn.service, turn.session_id].append(turn)
    fresh_ids, grown = {turn.id for turn in turns}, []
    for session in sessions.values():
        for at, turn in enumerate(session):
            earlier = session[max(0, at - TURNS) : at]
            if turn.id in fresh_ids:
                _borrow(turn, earlier)
            elif any(other.id in fresh_ids for other in earlier) and _borrow(turn, earlier):
                grown.append(turn)
    return grown


def _borrow(turn: Transcript, earlier: list[Transcript]) -> bool:
    history = [message for other in earlier for message in other.messages if not message.nested]
    known = turn.history_known and all(other.calls_known for other in earlier)
    if not (turn.history_borrowed or _tells_more(history, turn.history)):
        # The model's own input settles what came before, if the trace holds that.
        known = known or (turn.history_known and bool(turn.history))
        history = turn.history
    changed = (history, known) != (turn.history, turn.history_known)
    turn.history_borrowed = turn.history_borrowed or history is not turn.history
    turn.history, turn.history_known = history, known
    return changed


def _tells_more(borrowed: list[Message], shown: list[Message]) -> bool:
    def weight(history: list[Message]) -> tuple[int, int, bool]:
        calls = calls_in(history)
        return len(calls), sum(call.answered for call in calls), bool(history)

    return weight(borrowed) > weight(shown)
