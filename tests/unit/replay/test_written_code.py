"""What the code of a written simulator may do."""

import pytest

from afterrun import AfterrunError
from afterrun.replay.gaps.written_code import WrittenSimulator

CLASS = """
class OrderBook:
    tools = frozenset({"bid", "ask"})

    def __init__(self):
        self._count = 0
"""


def test_code_that_only_computes_is_added_after_what_the_file_holds():
    start = "import re\nfrom decimal import Decimal\nWORD = re.compile('a', re.I)\n"
    written = WrittenSimulator.read(start + CLASS, "import re\nSIMULATORS = {'a': 1}")
    assert (written.name, written.tools) == ("order_book", {"bid", "ask"})
    exec(written.added_to("import re\nSIMULATORS = {'a': 1}"), names := {})
    assert list(names["SIMULATORS"]) == ["a", "order_book"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("import pathlib", "import only from"),
        ("import json as j", "without `as`"),
        ("from json import codecs", "of json, use only"),
        ("from re import *", "of re, use only"),
        ("import json\njson.codecs", "json.codecs"),
        ("import json\nalias = json", "only as in `json.NAME`"),
        ("open('notes.txt')", "`open`"),
        ("getattr(1, 'real')", "`getattr`"),
        ("kind = (1).__class__", "__class__"),
        ("frame = (n for n in []).gi_frame", "gi_frame"),
        ("names = __builtins__", "__builtins__"),
        ("import afterrun\nafterrun.Answer.result = 1", "is not allowed"),
        ("import datetime\ndatetime.datetime.now()", "now"),
        ("def here(): return os.getcwd()", "`os`"),
        ("if False: os = None", "the name os is taken"),
        ("if False: open = None", "the name open is taken"),
        ("class Inner:\n    open = open", "`open`"),
        ("OWNER = 'Maria Gonzalez <maria.gonzalez@mail.test>'", "a customer's value"),
        ("def broken(:", "not valid Python"),
        ("class Other:\n    tools = {'x'}", "exactly one class"),
    ],
)
def test_other_code_is_refused(line, said):
    with pytest.raises(AfterrunError, match=said):
        WrittenSimulator.read(f"{line}\n{CLASS}", beside="import os")
