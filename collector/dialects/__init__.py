"""One module for each way of writing agent activity into spans. To add one, list it below."""

from typing import Protocol

from afterrun.collector.dialects import genai, openinference
from afterrun.collector.steps import Step
from afterrun.model.spans import Span


class Dialect(Protocol):
    NAME: str
    PREFIXES: tuple[str, ...]
    """How its attributes start. The rest are the application's own."""
    CAPTURE: str
    """What to set so that it sends the text of messages."""

    def read(self, span: Span) -> Step | None: ...


# Where two read the same span, the earlier wins and the later fills in what it lacks.
DIALECTS: list[Dialect] = [openinference, genai]
