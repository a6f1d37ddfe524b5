"""`afterrun.tool`, against a real environment. This process plays the trial."""

import asyncio
import functools
import inspect
import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, TypedDict

import pytest
from pydantic import BaseModel, Field

import afterrun
from trials import as_a_trial

ORDER = {"order_id": "A-1", "placed": "2026-03-01", "total": "9.90"}
RULES = {
    "tables": {"orders": {"key": "order_id"}},
    "tools": {
        "get_order": {
            "reads": "orders",
            "key": "order_id",
            "not_found": {"error": "order ${args.order_id} not found"},
        },
        "total": {"touches": "nothing", "returns": "9.90"},
        "double": {"real": True},
    },
}


@pytest.fixture
def trial(project, monkeypatch):
    with as_a_trial(project, monkeypatch, RULES, {"seed": {"orders": {"A-1": ORDER}}}) as attempt:
        yield attempt


def production():
    pytest.fail("the real tool ran")


def calls(trial):
    return [(call.name, call.arguments) for call in trial.calls]


class Order(BaseModel, strict=True):
    id: str = Field(alias="order_id")
    placed: date


@dataclass
class Bill:
    total: Decimal


class Cursor:
    """No JSON can be made into this."""


class Partly(TypedDict):
    order_id: str


class OrderNotFound(LookupError):
    def __init__(self, order_id):
        super().__init__(f"order {order_id} not found")
        self.order_id = order_id


class Shop:
    @afterrun.tool
    def get_order(self, order_id: str) -> dict:
        production()
        if not order_id:
            raise ValueError("give an id")
        return self._find(order_id)

    def _find(self, key):
        raise OrderNotFound(key)

    @afterrun.tool(name="get_order")
    @classmethod
    async def fetch(cls, order_id: str) -> dict:
        production()

    @afterrun.tool(name="get_order")
    @staticmethod
    def look(order_id: str) -> dict:
        production()


def test_methods_closures_partials_and_other_names_reach_the_environment(trial):
    def get_order(database, order_id):
        production()

    [partial] = afterrun.tool([functools.partial(get_order, object())])
    answers = [Shop().get_order("A-1"), asyncio.run(Shop.fetch("A-1")), Shop.look("A-1")]
    assert [*answers, partial("A-1")] == [ORDER] * 4
    assert calls(trial) == [("get_order", {"order_id": "A-1"})] * 4
    assert str(inspect.signature(partial)) == "(order_id)"
    assert str(inspect.signature(Shop().fetch)) == "(order_id: str) -> dict"


@pytest.mark.parametrize(
    ("name", "declared", "expected"),
    [
        ("get_order", Order | None, Order(order_id="A-1", placed=date(2026, 3, 1))),
        ("get_order", "Bill", Bill(Decimal("9.90"))),
        ("get_order", str, json.dumps(ORDER)),
        ("get_order", Partly, ORDER),
        ("get_order", "KnownOnlyToTypeCheckers", ORDER),
        ("total", Decimal, Decimal("9.90")),
        ("total", dict, "9.90"),
        ("total", str | Sequence[dict[str, Any]] | Cursor, "9.90"),
        ("get_order", str | Sequence[dict[str, Any]] | Cursor, ORDER),
        ("get_order", str | Cursor, json.dumps(ORDER)),
        ("get_order", Cursor | Bill, Bill(Decimal("9.90"))),
        ("get_order", Bill | str, Bill(Decimal("9.90"))),
        ("total", Bill | str, "9.90"),
        ("get_order", "Bill | typing_only.Row | None", Bill(Decimal("9.90"))),
        ("get_order", "dict[str, KnownOnlyToTypeCheckers]", ORDER),
        ("get_order", Any, ORDER),
    ],
)
def test_the_result_has_the_annotated_type(trial, name, declared, expected):
    def tool(order_id=None) -> declared:
        production()

    arguments = ["A-1"] if name == "get_order" else []
    assert afterrun.tool(tool, name=name)(*arguments) == expected


def test_a_refusal_is_the_exception_that_the_source_raises(trial):
    with pytest.raises(OrderNotFound, match=r"^order Z-7 not found$") as refused:
        Shop().get_order("Z-7")
    assert isinstance(refused.value, afterrun.ToolError)
    assert refused.value.order_id == "Z-7"


def test_a_refusal_is_what_a_decorator_turns_it_into(trial):
    def translated(function):
        @functools.wraps(function)
        def call(order_id):
            try:
                return function(order_id)
            except LookupError as error:
                raise RuntimeError(str(error)) from None

        return call

    @afterrun.tool
    @translated
    def get_order(order_id):
        raise OrderNotFound(order_id)

    with pytest.raises(RuntimeError, match=r"^order Z-7 not found$"):
        get_order("Z-7")


class HttpError(Exception):
    def __init__(self, status, *, detail):
        super().__init__(detail)
        self.status = status


@pytest.mark.parametrize(
    ("raises", "kind"),
    [
        (KeyError, KeyError),
        (FileNotFoundError, OSError),
        (Exception, Exception),
        (HttpError, HttpError),
        (lambda words: HttpError(404, detail=words), HttpError),
    ],
)
def test_the_exception_can_be_named(trial, raises, kind):
    get_order = afterrun.tool(lambda order_id: production(), name="get_order", raises=raises)
    with pytest.raises(kind, match=r"^order Z-7 not found$") as refused:
        get_order("Z-7")
    assert isinstance(refused.value, afterrun.ToolError)


def test_a_gap_is_never_the_tools_own_exception(trial):
    with pytest.raises(afterrun.ToolError, match="track has no rule") as gap:
        afterrun.tool(lambda: production(), name="track", raises=OrderNotFound)()
    assert not isinstance(gap.value, OrderNotFound)


def test_a_real_tool_that_is_wrapped_twice_runs_and_is_reported_once(trial):
    @afterrun.tool
    def double(n):
        return n * 2

    for again in (double, functools.cache(double)):
        assert afterrun.tool([again])[0](4) == 8
    assert [call.result for call in trial.calls] == [8, 8]


def test_langchain_tools(trial):
    from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, tool

    class Lookup(BaseTool):
        name: str = "get_order"
        description: str = "Looks an order up."

        def _run(self, order_id: str, run_manager=None) -> dict:
            production()

    @tool(response_format="content_and_artifact")
    async def get_order(
        order_id: str,
        user: Annotated[str, InjectedToolArg],
        call_id: Annotated[str, InjectedToolCallId],
    ) -> tuple[str, bytes]:
        """Looks an order up."""
        production()

    by_class, by_function = afterrun.tool([Lookup(), get_order])
    assert by_class.invoke({"order_id": "A-1"}) == ORDER
    assert asyncio.run(by_class.ainvoke({"order_id": "A-1"})) == ORDER
    call = {"type": "tool_call", "id": "c", "args": {"order_id": "A-1", "user": "u1"}}
    assert json.loads(asyncio.run(by_function.ainvoke(call)).content) == ORDER
    assert calls(trial) == [("get_order", {"order_id": "A-1"})] * 3


def test_an_envelope_of_a_frameworks_is_filled_or_refused(trial):
    from langgraph.types import Command
    from pydantic_ai import ToolReturn

    def for_the_model(order_id) -> ToolReturn:
        production()

    def for_the_graph(order_id) -> Command:
        production()

    assert afterrun.tool(for_the_model, name="get_order")("A-1").return_value == ORDER
    with pytest.raises(afterrun.ToolError, match="cannot be made into a Command"):
        afterrun.tool(for_the_graph, name="get_order")("A-1")


def test_an_agents_sdk_tool_that_was_made_by_hand(trial):
    from agents import FunctionTool

    async def invoke(context, arguments):
        production()

    tool = afterrun.tool(FunctionTool("get_order", "Looks an order up.", {}, invoke))
    assert json.loads(asyncio.run(tool.on_invoke_tool(None, '{"order_id": "A-1"}'))) == ORDER


def test_in_production_a_tool_object_is_left_alone():
    from langchain_core.tools import StructuredTool

    def add(a: int) -> int:
        """Adds one."""
        return a + 1

    tool = StructuredTool.from_function(add)
    assert afterrun.tool([tool])[0] is tool
    assert tool.func is add


@pytest.mark.parametrize(
    ("target", "options", "advice"),
    [
        ("get_order", {}, "write name='get_order'"),
        ([{"type": "web_search"}], {}, "not dict: leave it out"),
        ([len], {"name": "size"}, "wrap that tool by itself"),
        (len, {"raises": (KeyError, ValueError)}, "one exception class"),
        (lambda: (yield), {}, "cannot answer for a generator"),
    ],
)
def test_misuse_says_what_to_do(target, options, advice):
    with pytest.raises(TypeError, match=advice):
        afterrun.tool(target, **options)
