"""Where a task starts, what its seed borrows, and what is kept out of git."""

import os
import pty
import re
import subprocess
import sys

import pytest

import afterrun
from helpers import (
    NEW,
    OLD,
    call,
    conversation,
    get_order,
    labelled,
    request,
    trace_id,
    update_address,
)

FIRST, SECOND = trace_id(1), trace_id(2)
ORDER = {"order_id": "A-100", "status": "pending", "address": OLD}


def store(project, *traces):
    project.load(request(*(span for trace in traces for span in trace)))


def promote(project, *words):
    [promotion] = project.json("promote", *words)
    return promotion, project.yaml(promotion["path"])


@pytest.fixture
def two_turns(support):
    first = ["Mude o A-100 para a Rua Nova.", get_order(), update_address("Rua Nova")]
    traces = [
        conversation(*first[1:], text=first[0], answer="Certo."),
        conversation(update_address(), text=f"Não, para {NEW}.", after=[first], trace=2),
    ]
    store(support, *(labelled(trace, session__id="ticket-7") for trace in traces))
    return support


def test_a_chosen_turn_starts_from_the_state_as_it_was_then(two_turns):
    _, task = promote(two_turns, "ticket-7", "--turn", 2, "--raw")
    assert task["seed"]["orders"]["A-100"]["address"] == "Rua Nova"
    assert (task["input"], len(task["history"]), "turns" in task) == (f"Não, para {NEW}.", 6, False)
    assert "last turn" in two_turns.error("promote", "ticket-7", "--turn", 3)


def test_a_whole_conversation_is_played_turn_by_turn(two_turns):
    _, task = promote(two_turns, "ticket-7", "--expect", "orders.A-100.address=2 after 4", "--raw")
    assert task["seed"] == {"orders": {"A-100": ORDER}}
    assert (task["turns"], "history" in task) == ([f"Não, para {NEW}."], False)
    agent = """
        from support.shop import get_order, update_address

        def answer(message, history):
            if not history:
                return get_order("A-100")["status"]
            assert history[-1] == {"role": "assistant", "content": "pending"}
            update_address("A-100", f"2 after {len(history)}" if "Não" in message else "")
        """
    two_turns.write("agent.py", agent)
    two_turns.run("run", "-k", 1, "--agent", "agent:answer")


def test_like_takes_the_outcome_and_the_reference_from_a_good_run(support):
    store(
        support,
        conversation(get_order(), update_address("Av. Brasil")),
        conversation(get_order(), update_address(), trace=2),
        conversation(get_order(key="B-7"), update_address(key="B-7"), text="B-7", trace=3),
    )
    promotion, task = promote(support, FIRST, "--like", SECOND, "--raw")
    assert promotion["reproduced"] and promotion["warnings"] == []
    assert task["graders"][-1] == "same_outcome"
    assert task["reference"]["calls"][-1] == {"update_address": update_address().arguments}
    assert "Av. Brasil" in promotion["grades"][-1]["reason"]
    assert "other records" in support.error("promote", FIRST, "--like", trace_id(3))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("more.yaml", "orders:\n  B-7: {order_id: B-7, status: held, address: Rua 7}"),
        ("more.json", '{"orders": [{"order_id": "B-7", "status": "held", "address": "Rua 7"}]}'),
        (SECOND, None),
    ],
)
def test_a_file_or_a_transcript_adds_to_the_seed(support, name, text):
    other = conversation(get_order("held", "Rua 7", "B-7"), text="B-7", trace=2)
    store(support, conversation(get_order()), other)
    assert list(promote(support, FIRST)[1]["seed"]["orders"]) == ["A-100"]
    if text:
        support.write(name, text)
    promotion, task = promote(support, FIRST, "--seed-from", name)
    answer = (
        afterrun.load_task(promotion["path"]).environment().call("get_order", {"order_id": "B-7"})
    )
    assert (answer.result["status"], task["borrowed"]) == ("held", {name: ["orders.B-7"]})


@pytest.fixture
def blind_write(support):
    store(support, conversation(update_address(), get_order(address=NEW)))
    return support


def test_a_value_that_was_never_seen_is_named_and_can_be_set(blind_write):
    assert promote(blind_write, FIRST)[0]["needs"] == ["orders.A-100.address"]
    promotion, task = promote(blind_write, FIRST, "--set", f"orders.A-100.address={OLD}", "--raw")
    assert (promotion["needs"], task["seed"]["orders"]["A-100"]) == ([], ORDER)
    assert "partial" not in task


def test_on_a_terminal_it_asks_for_that_value(blind_write):
    ours, theirs = pty.openpty()
    os.write(ours, f"{OLD}\n".encode())
    command = [sys.executable, "-m", "afterrun", "promote", FIRST, "--name", "t", "--raw"]
    subprocess.run(command, cwd=blind_write.root, stdin=theirs, stderr=theirs, check=True)
    assert b"what orders.A-100.address was before" in os.read(ours, 9999)
    assert blind_write.yaml("evals/tasks/t.yaml")["seed"]["orders"]["A-100"] == ORDER


def test_many_failures_are_promoted_without_their_near_duplicates(support):
    def failure(trace, key, *more):
        calls = get_order("shipped", key=key), update_address(f"Rua {trace}", key), *more
        return conversation(*calls, text=f"Troque o endereço do pedido {key}.", trace=trace)

    store(support, failure(1, "A-1"), failure(2, "A-2"), failure(3, "A-3", *[get_order()] * 4))
    assert len(support.json("promote", "--failures")) == 2
    again = support.run("promote", "--failures")
    assert again.stderr.count("near-duplicate") == 3 and "Wrote" not in again.stdout
    assert len(support.json("promote", "--failures", "--keep-duplicates")) == 3


def customer(key, *orders):
    return call("get_customer", {"customer_id": key}, {"customer_id": key, "orders": [*orders]})


def test_linked_records_come_from_the_nearest_trace_and_no_others_do(project):
    def visit(trace, key, *orders, **labels):
        calls = customer(key, *(o.arguments["order_id"] for o in orders)), *orders
        return labelled(conversation(*calls, text=f"I am {key}.", trace=trace), **labels)

    store(
        project,
        visit(1, "C-1", get_order("pending", key="A-1"), get_order(key="A-2")),
        visit(7, "C-1", get_order("shipped", key="A-1"), get_order(key="A-2")),
        visit(8, "C-2", get_order(key="B-1"), get_order(key="B-2")),
        visit(9, "C-1", get_order("lost", key="A-1"), tenant__id="another"),
        conversation(customer("C-1", "A-1", "A-2"), text="I am C-1.", trace=10),
    )
    promotion, task = promote(project, trace_id(10))
    assert task["borrowed"] == {trace_id(7): ["orders.A-1", "orders.A-2"]}
    assert task["seed"]["orders"]["A-1"]["status"] == "shipped"
    assert not re.search("C-2|B-1|B-2", (project.root / promotion["path"]).read_text())


EMAIL, PHONE, CARD = "maria.souza@gmail.com", "+55 11 98765-4321", "4111 1111 1111 1111"


@pytest.fixture
def personal(project):
    record = {"email": EMAIL, "name": "Maria Souza", "phone": PHONE, "card": CARD, "street": OLD}
    read = call("get_user", {"email": EMAIL}, record)
    write = call("set_phone", {"email": EMAIL, "phone": "+55 11 91234-5678"}, "saved")
    earlier = [f"Sou Maria Souza, {EMAIL}, cartão {CARD}.", read]
    project.write("afterrun.yaml", "redact: {cards: false}\npersonal: [name]")
    text = "Meu número não é mais 98765-4321, e sim +55 11 95555-0000."
    store(project, conversation(write, text=text, answer="Feito, Maria.", after=[earlier]))
    return project


def test_personal_data_gets_the_same_stand_in_everywhere(personal):
    promotion, task = promote(personal, FIRST, "--expect", f"users.{EMAIL}.phone=+55 11 95555-0000")
    saved = "".join(path.read_text() for path in personal.root.glob("evals/**/*.yaml")).lower()
    secrets = ("maria", "souza", "gmail", "8765", "4321", "5678", "5555", "1111 1111")
    assert [secret for secret in secrets if secret in saved] == []

    [(email, user)] = task["seed"]["users"].items()
    assert re.fullmatch(r"[a-z]+\.[a-z]+@\w+\.example\.com", email) and user["email"] == email
    assert (
        re.fullmatch(r"\+55 11 \d{5}-\d{4}", user["phone"]) and user["phone"][-10:] in task["input"]
    )
    assert task["history"][0]["content"] == f"Sou {user['name']}, {email}, cartão {user['card']}."
    assert (promotion["reproduced"], promotion["personal"]) == (True, [])

    environment = afterrun.load_task(promotion["path"]).environment()
    environment.call("set_phone", {"email": email, "phone": task["input"][-18:-1]})
    expected = task["graders"][0]["state"]
    assert environment.outcome.value(expected["path"]) == expected["equals"]


def test_stand_ins_depend_on_the_projects_key(personal):
    first, again = (promote(personal, FIRST, "--personal", "street") for _ in range(2))
    assert first[1]["seed"] == again[1]["seed"] and first[0]["personal"] == []
    assert "Flores" not in str(first[1])
    (personal.root / ".afterrun/key").unlink()
    assert promote(personal, FIRST)[1]["seed"].keys() == first[1]["seed"].keys()
    assert promote(personal, FIRST)[1]["seed"]["users"].keys() != first[1]["seed"]["users"].keys()
    assert list(promote(personal, FIRST, "--raw")[1]["seed"]["users"]) == [EMAIL]


def user(key, field="username"):
    return call("get_user", {field: key}, {field: key, "plan": "free"})


def test_a_named_key_is_replaced_in_the_seed_and_hints_use_the_real_one(project):
    write = call("set_plan", {"username": "mariana", "plan": "pro"}, "saved")
    store(project, conversation(user("mariana"), write, text="Sou mariana."))
    promotion, task = promote(project, FIRST, "--personal", "username", "--personal", "adress")
    [(key, record)] = task["seed"]["users"].items()
    assert "mariana" not in str(task) and task["input"] == f"Sou {key}."
    assert record == {"username": key, "plan": "free"}
    hint, typo = promotion["warnings"]
    assert "--expect users.mariana.plan=VALUE" in hint and "adress replaced nothing" in typo
    words = "--personal", "username", "--expect", "users.mariana.plan=free"
    promotion, task = promote(project, FIRST, *words)
    assert promotion["reproduced"] and task["graders"][0]["state"]["path"] == f"users.{key}.plan"


def test_a_key_too_short_to_follow_stays_and_is_listed(project):
    store(project, conversation(user(42, "user_id"), text="I am 42."))
    promotion, task = promote(project, FIRST, "--personal", "user_id")
    assert task["seed"] == {"users": {"42": {"user_id": 42, "plan": "free"}}}
    assert promotion["personal"] == ["user_id"]


def test_an_email_in_a_transcripts_id_is_in_no_file_or_file_name(project):
    line = {"id": f"{EMAIL}-1", "messages": [{"role": "user", "content": "Oi"}]}
    project.run("import", project.write("chat.jsonl", line))
    promotion, task = promote(project, EMAIL)
    assert "souza" not in f"{promotion['task']} {task}" and promotion["transcript"] == line["id"]


def test_stand_ins_that_change_an_answer_are_warned_of(project):
    rule = "{reads: users, key: username, refuses: [{when: record.plan == 'free', error: pay}]}"
    project.write("evals/tools.yaml", f"tools: {{get_user: {rule}}}")
    project.write("more.yaml", "users: {ana: {plan: free}}")
    store(project, conversation(call("get_user", {"username": "ana"}, error="pay")))
    promotion, _ = promote(project, FIRST, "--seed-from", "more.yaml", "--personal", "plan")
    assert "get_user answers differently" in promotion["warnings"][1]


@pytest.mark.parametrize("tool", ["search_customers", "find_customer"])
def test_a_search_or_a_shared_postcode_borrows_no_strangers(project, tool):
    def visit(trace, name):
        record = {"customer_id": f"C-{trace}0", "name": name, "postcode": "01310-100"}
        record["bio"] = f"a customer of many years, number {trace}"
        made = call(tool, {"name": name, "postcode": "01310-100"}, record)
        if tool == "search_customers":
            made = call(tool, {"query": f"the customer called {name}"}, [record])
        return conversation(made, text=f"I am {name}, a customer at 01310-100.", trace=trace)

    names = ["Ana Lima", "Bruno Costa", "Carla Dias", "Davi Melo", "Eva Rocha"]
    store(project, *(visit(trace, name) for trace, name in enumerate(names, 1)))
    assert list(promote(project, FIRST)[1]["seed"]["customers"]) == ["C-10"]


def test_an_id_of_one_table_borrows_no_record_of_another(project):
    def read(kind, trace):
        made = call(f"get_{kind}", {f"{kind}_id": "000062"}, {f"{kind}_id": "000062", kind: "x"})
        return conversation(made, text="What is next?", trace=trace)

    store(project, read("event", 1), read("invoice", 2))
    assert list(promote(project, FIRST)[1]["seed"]) == ["events"]


def test_a_slip_in_an_added_record_is_named(support):
    store(support, conversation(get_order()))
    promotion, _ = promote(support, FIRST, "--set", "orders.A-10.status=held")
    assert "orders.A-10 lacks address" in promotion["warnings"][-1]
    support.write("more.yaml", "orders: {B-1: {order_id: B-2}}")
    support.write("task.yaml", "seed: {orders: {}}\npartial: [B-1]")
    for words, message in [
        (["--set", "orders.A-100.adress=x"], "Did you mean address?"),
        (["--seed-from", "more.yaml"], "more.yaml:1: orders.B-1: its order_id is B-2"),
        (["--seed-from", "task.yaml"], "task.yaml:2: partial: expected keys by table"),
    ]:
        assert message in support.error("promote", FIRST, *words)


def test_options_that_contradict_each_other_are_refused(support):
    store(support, conversation(get_order()))
    status = "orders.A-100.status"
    for words, message in [
        (["--raw", "--personal", "address"], "--raw replaces nothing"),
        (["--like", FIRST], "the run that is being promoted"),
        (["--expect", f"{status}=a", "--expect", f"{status}=b"], "two values"),
        (["--expect", f"{status}.code=a"], f"{status} is one value"),
    ]:
        assert message in support.error("promote", FIRST, *words)


def test_a_name_is_taken_by_a_task_in_any_folder(support):
    store(support, conversation(get_order()))
    moved = support.write("evals/tasks/orders/mine.yml", "input: Oi")
    assert "orders/mine.yml exists" in support.error("promote", FIRST, "--name", "mine")
    assert promote(support, FIRST, "--name", "mine", "--force")[0]["path"] == str(moved)


def test_among_many_the_one_that_fails_is_named_and_the_rest_are_written(support):
    moved = conversation(get_order(), update_address())
    store(support, moved, conversation(get_order(key="B-7"), text="B", trace=2))
    words = "promote", FIRST, SECOND, "--expect", "orders.A-100.address=x"
    done = support.run(*words, status=2)
    assert f"{SECOND[:12]} was not promoted" in done.stderr and done.stdout.count("Wrote") == 1
