import datetime as dt
import enum
import random
import uuid
from dataclasses import dataclass
from decimal import Decimal

import pydantic
import pytest

from afterrun.replay.simulators.text.reprs import as_plain, as_typed, read_repr
from afterrun.replay.simulators.text.tables import learn_style, read_table, write_table


class State(enum.Enum):
    ON_HOLD = "on_hold"


@dataclass
class Line:
    sku: str
    price: Decimal


class Order(pydantic.BaseModel):
    id: uuid.UUID
    state: State
    placed: dt.datetime
    lines: list[Line]
    note: str | None = None


ORDER = Order(
    id=uuid.UUID(int=7),
    state=State.ON_HOLD,
    placed="2026-03-01T10:00:00Z",
    lines=[Line("it's", Decimal("1.50")), Line('a "b"\n', Decimal("-20.00"))],
)


@pytest.mark.parametrize(
    "text",
    [
        repr(ORDER),
        str(ORDER),
        repr([(1, "Ana", None), (2, "Bø", True)]),
        repr([(1e-07,)]),
        repr({1: dt.date(2026, 1, 2), 2: dt.time(9, 30)}),
        repr([dt.datetime(2026, 1, 2, 3, 4, 5, 6, dt.timezone(dt.timedelta(hours=-3)))]),
        repr({"at": dt.datetime(2026, 1, 2, tzinfo=dt.UTC), "tags": ()}),
    ],
)
def test_a_repr_goes_to_json_and_back(text):
    types = {}
    plain = as_plain(read_repr(text), types.__setitem__)
    assert repr(as_typed(plain, types)) == text


def test_a_repr_reads_as_the_json_that_a_tool_would_give():
    assert as_plain(read_repr(repr(ORDER))) == {
        "id": "00000000-0000-0000-0000-000000000007",
        "state": "on_hold",
        "placed": "2026-03-01T10:00:00+00:00",
        "lines": [{"sku": "it's", "price": 1.5}, {"sku": 'a "b"\n', "price": -20}],
        "note": None,
    }


@pytest.mark.parametrize(
    "text",
    ["", "Done.", "[1, 2", "len('a') + 1", "<Order object at 0x1>", "[" * 5000, "{[1]: 2}", "'a"],
)
def test_other_text_is_no_repr(text):
    with pytest.raises(ValueError, match=r"^it is"):
        read_repr(text)


TABLES = {
    "csv": "id,name\r\n7,Ana Lu\r\n120,\r\n",
    "tsv": "id\tname\n7\tAna Lu\n120\t",
    "pipes": "id | name\n7 | Ana Lu\n120 | ",
    "markdown": "| id | name |\n|---|---|\n| 7 | Ana Lu |\n| 120 |  |",
    "spaced markdown": "| id | name |\n| --- | --- |\n| 7 | Ana Lu |\n| 120 |  |\n",
    "markdown by header": "| id | name |\n|----|------|\n| 7 | Ana Lu |\n| 120 |  |",
    "pandas markdown": "|   id | name   |\n|-----:|:-------|\n|    7 | Ana Lu |\n|  120 |        |",
    "psql": " id  |  name  \n-----+--------\n   7 | Ana Lu\n 120 | \n(2 rows)\n\n",
    "mysql": "+-----+--------+\n| id  | name   |\n+-----+--------+\n|   7 | Ana Lu |\n"
    "| 120 |        |\n+-----+--------+",
    "kubectl": "id    name\n7     Ana Lu\n120   \n",
    "ruled": "  id  name\n----  ------\n   7  Ana Lu\n 120  ",
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_is_read_and_other_rows_are_written_in_its_style(kind):
    style = learn_style([TABLES[kind]])
    assert read_table(TABLES[kind], style) == (["id", "name"], [["7", "Ana Lu"], ["120", ""]])
    rng = random.Random(kind)
    for _ in range(20):
        rows = [[str(rng.randrange(10**6)), rng.choice(["x", "a, b", "Zoë"])] for _ in range(3)]
        assert read_table(write_table(["id", "name"], rows, style), style) == (["id", "name"], rows)


@pytest.mark.parametrize("text", ["", "Done.", "a,b\n1,2,3", "| a | b |\n|---|---|\n| 1 | 2 | 3 |"])
def test_other_text_is_no_table(text):
    assert learn_style([text]) is None
