"""One configured grader, and the rule that keeps its breakage apart from the agent's failure."""

import inspect
from copy import deepcopy
from dataclasses import dataclass

from afterrun.errors import Unknown, describe
from afterrun.graders import redacted
from afterrun.graders.custom import Check
from afterrun.graders.entries import Options
from afterrun.model.grading import Episode, Grade
from afterrun.model.values import Json, encodable

_LONGEST_REASON = 10_000


@dataclass(frozen=True)
class Grader:
    name: str
    version: str
    check: Check
    settings: dict[str, Json]
    options: Options
    own_root: str = ""
    """The project's folder, if this is the user's code, which may even alter the episode."""
    may_stall: bool = False

    def __call__(self, episode: Episode) -> Grade:
        # A judge is told what a mark is, and costs too much to ask again.
        if not redacted.marks_in(episode) or not inspect.isfunction(self.check):
            return self.signed(self._grade(episode, self.settings))
        code = self.check if self.own_root else None
        return self.signed(redacted.grade(episode, self._grade, self.settings, code))

    def _grade(self, episode: Episode, settings: dict[str, Json]) -> Grade:
        try:
            return self._as_grade(
                self.check(deepcopy(episode) if self.own_root else episode, **settings)
            )
        except Unknown as missing:
            return Grade("unknown", str(missing))
        except (Exception, SystemExit) as error:
            return Grade("error", f"the grader raised {describe(error, self.own_root)}")

    def signed(self, grade: Grade) -> Grade:
        step = grade.step if type(grade.step) is int and 0 <= grade.step < 1e9 else None
        reason = encodable(str(grade.reason)[:_LONGEST_REASON])
        return Grade(
            grade.verdict,
            reason,
            step=step,
            grader=self.name,
            version=self.version,
            layer=self.options.layer,
            weight=self.options.weight,
            gates=self.options.gates,
        )

    def _as_grade(self, returned: object) -> Grade:
        if isinstance(returned, Grade):
            return returned
        if not isinstance(returned, bool):
            kind = "None" if returned is None else type(returned).__name__
            return Grade("error", f"the grader returned {kind}, not True, False or a Grade")
        claim = (inspect.getdoc(self.check) or "").partition("\n")[0]
        if not claim:
            return Grade("pass" if returned else "fail", f"the grader returned {returned}")
        return Grade("pass", claim) if returned else Grade("fail", f"does not hold: {claim}")
