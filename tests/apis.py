"""Two HTTP APIs with real logic, the kinds of tool that agents reach them by, and seeded runs."""

import copy
import json
import random
import re
import threading
import uuid
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from afterrun.model.transcript import ToolCall

TOKEN = "shp9f8Kq2LmZx7Tt41Vb"
WORDS = "amber birch cedar delta ember flint grove heron ivory juniper".split()


class Refusal(Exception):
    """A status and a message."""


class Api:
    """Each handler's docstring is its route. A request is a method, a path, a query and a body."""

    def __init__(self, number):
        self.number, self.chance = number, random.Random(number)
        self.data = self.stock()

    def handle(self, method, path, query, body):
        try:
            for handler in filter(callable, vars(type(self)).values()):
                if found := re.fullmatch(handler.__doc__ or "", f"{method} {path}"):
                    given = query if method == "GET" else copy.deepcopy(body) or {}
                    return copy.deepcopy(handler(self, *found.groups(), **given))
            raise Refusal(404, "No such route")
        except Refusal as refusal:
            return refusal.args[0], self.refusal(refusal.args[1])

    def find(self, table, key):
        if key not in self.data[table]:
            raise Refusal(404, f"Record {key} not found")
        return self.data[table][key]


class Shop(Api):
    """UUIDs, `data` wrappers, an action, a PUT that clears what it is not given, and a 204."""

    origin = "https://shop.example"

    def stock(self):
        self.customer = f"cus_{self.number + 310}x{self.number % 7}"
        orders = [
            {
                "id": str(uuid.UUID(int=self.chance.getrandbits(128))),
                "customer_id": self.customer,
                "status": status,
                "address": f"{self.chance.randint(1, 99)} {self.chance.choice(WORDS)} lane",
                "note": self.chance.choice(WORDS),
            }
            for status in ("pending", "pending", "shipped")
        ]
        self.ids = [order["id"] for order in orders]
        return {"orders": dict(zip(self.ids, orders, strict=True))}

    def refusal(self, message):
        return {"error": {"message": message}}

    def search(self, customer_id):
        "GET /api/v2/orders"
        return 200, {"data": [*self.data["orders"].values()]}

    def show(self, key):
        "GET /api/v2/orders/([^/]+)"
        return 200, {"data": self.find("orders", key)}

    def change(self, key, **fields):
        "PATCH /api/v2/orders/([^/]+)"
        self.find("orders", key).update(fields)
        return self.show(key)

    def put(self, key, address=None, note=None):
        "PUT /api/v2/orders/([^/]+)"
        return self.change(key, address=address, note=note)

    def cancel(self, key):
        "POST /api/v2/orders/([^/]+)/cancel"
        if self.find("orders", key)["status"] != "pending":
            raise Refusal(409, "Only a pending order can be cancelled")
        return self.change(key, status="cancelled")

    def remove(self, key):
        "DELETE /api/v2/orders/([^/]+)"
        del self.data["orders"][self.find("orders", key)["id"]]
        return 204, None

    def look(self):
        return "GET", "/api/v2/orders", {"customer_id": self.customer}, None

    def plan(self, chance):
        path, word = f"/api/v2/orders/{chance.choice(self.ids)}", chance.choice(WORDS[:2])
        write = chance.choice(
            [
                ("PATCH", path, {}, {"address": f"7 {word} road"}),
                ("PATCH", path, {}, {"address": f"7 {word} road", "note": None}),
                ("PUT", path, {}, {"address": f"7 {word} road", "note": word}),
                ("POST", f"{path}/cancel", {}, None),
                ("DELETE", path, {}, None),
            ]
        )
        return [write, ("GET", path, {}, None)]


class Billing(Api):
    """Lists in an envelope with its own URL, updates by POST, and a DELETE that only cancels."""

    origin = "https://billing.example"

    def stock(self):
        self.customer = f"cus_{self.number + 310}x{self.number % 7}"
        self.ids = [f"sub_{self.chance.getrandbits(48):x}" for _ in range(3)]
        plan = {"object": "plan", "customer": self.customer, "seats": 1, "status": "active"}
        return {"plans": {key: {"id": key} | plan for key in self.ids}}

    def refusal(self, message):
        return {"error": {"message": message}}

    def search(self, customer):
        "GET /v1/plans"
        found = [*self.data["plans"].values()]
        return 200, {"object": "list", "data": found, "has_more": False, "url": "/v1/plans"}

    def show(self, key):
        "GET /v1/plans/([^/]+)"
        return 200, self.find("plans", key)

    def change(self, key, **fields):
        "POST /v1/plans/([^/]+)"
        self.find("plans", key).update(fields)
        return self.show(key)

    def cancel(self, key):
        "DELETE /v1/plans/([^/]+)"
        return self.change(key, status="canceled")

    def look(self):
        return "GET", "/v1/plans", {"customer": self.customer}, None

    def plan(self, chance):
        path, seats = f"/v1/plans/{chance.choice(self.ids)}", {"seats": chance.randint(2, 3)}
        write = chance.choice([("POST", path, {}, seats), ("DELETE", path, {}, None)])
        return [write, ("GET", path, {}, None), self.look()]


class Hub(Api):
    """Two repositories with the same issue numbers, whose issues do not name their repository.

    A list shows the open issues, unless it is asked for `state=all`.
    """

    origin = "https://hub.example"

    def stock(self):
        self.repos = [f"{WORDS[self.number % 10]}/{name}{self.number}" for name in ("web", "api")]
        return {
            repo: {
                str(n): {
                    "id": self.chance.getrandbits(30),
                    "number": n,
                    "title": " ".join(self.chance.sample(WORDS, 2)),
                    "state": "open",
                }
                for n in (11, 12, 13)
            }
            for repo in self.repos
        }

    def refusal(self, message):
        return {"message": message}

    def index(self, repo, state="open"):
        r"GET /repos/(\w+/\w+)/issues"
        return 200, [one for one in self.data[repo].values() if state in ("all", one["state"])]

    def show(self, repo, key):
        r"GET /repos/(\w+/\w+)/issues/(\d+)"
        return 200, self.find(repo, key)

    def change(self, repo, key, **fields):
        r"PATCH /repos/(\w+/\w+)/issues/(\d+)"
        self.find(repo, key).update(fields)
        return self.show(repo, key)

    def look(self, at=0, **query):
        return "GET", f"/repos/{self.repos[at]}/issues", query, None

    def plan(self, chance):
        at = chance.randrange(2)
        path = f"/repos/{self.repos[at]}/issues/{chance.randint(11, 12)}"
        write = "PATCH", path, {}, {"state": "closed"}
        after = [("GET", path, {}, None), self.look(at), self.look(at, state="all")]
        return [self.look(1), write, *after]


class Forge(Api):
    """Slugs, numbers that start again in each project, nested comments and `.json` endings."""

    origin = "https://forge.example"

    def stock(self):
        self.project = f"{WORDS[self.number % 10]}-{WORDS[self.number // 10 % 10]}"
        tickets = {
            str(n): {
                "id": 5000 + 50 * self.number + n,
                "number": n,
                "project": self.project,
                "title": " ".join(self.chance.sample(WORDS, 2)),
                "state": "open",
                "locked": False,
            }
            for n in (1, 2, 3)
        }
        return {"tickets": tickets, "comments": {}}

    def refusal(self, message):
        return {"detail": message}

    def index(self, project):
        r"GET /projects/([^/]+)/tickets\.json"
        return 200, [*self.data["tickets"].values()]

    def show(self, project, key):
        r"GET /projects/([^/]+)/tickets/(\d+)\.json"
        return 200, self.find("tickets", key)

    def change(self, project, key, ticket):
        r"PATCH /projects/([^/]+)/tickets/(\d+)\.json"
        self.find("tickets", key).update(ticket)
        return self.show(project, key)

    def comments(self, project, key):
        r"GET /projects/([^/]+)/tickets/(\d+)/comments\.json"
        ticket = self.find("tickets", key)["number"]
        return 200, [c for c in self.data["comments"].values() if c["ticket_number"] == ticket]

    def comment(self, project, key, text):
        r"POST /projects/([^/]+)/tickets/(\d+)/comments\.json"
        made = {"id": 90_000 + 100 * self.number + len(self.data["comments"]), "text": text}
        made |= {"project": project, "ticket_number": self.find("tickets", key)["number"]}
        self.data["comments"][made["id"]] = made
        return 201, made

    def look(self):
        return "GET", f"/projects/{self.project}/tickets.json", {}, None

    def plan(self, chance):
        path = f"/projects/{self.project}/tickets/{chance.randint(1, 3)}"
        if chance.random() < 0.3:
            body = {"text": f"Seen in {chance.choice(WORDS[:2])} too"}
            return [(m, f"{path}/comments.json", {}, b) for m, b in (("POST", body), ("GET", None))]
        fields = chance.choice([{"state": "closed"}, {"locked": True}, {"title": "renamed"}])
        return [
            ("PATCH", f"{path}.json", {}, {"ticket": fields}),
            ("GET", f"{path}.json", {}, None),
        ]


def _url(api, path, query):
    return api.origin + path + (f"?{urlencode(query)}" if query else "")


def _text(body, **style):
    return "" if body is None else json.dumps(body, **style)


# Each client turns a request into a tool's name, its arguments and a function that words the reply.


def envelope_client(api, method, path, query, body):
    arguments = {"method": method, "url": api.origin + path, "params": query or None, "json": body}

    def worded(status, body):
        headers = {"Content-Type": "application/json", "X-Request-Id": uuid.uuid4().hex}
        return {"status_code": status, "ok": status < 400, "headers": headers, "data": body}

    return "call_api", arguments | {"headers": {"Authorization": f"Bearer {TOKEN}"}}, worded


def text_client(api, method, path, query, body):
    target = _url(api, path, query).removeprefix(api.origin)
    arguments = {"verbo": method.lower(), "caminho": target, "corpo": _text(body)}

    def worded(status, body):
        return f"HTTP {status} {HTTPStatus(status).phrase}\n{_text(body, indent=2)}"

    return "chamar", arguments, worded


def text_body_client(api, method, path, query, body):
    arguments = {"request": f"{method} {_url(api, path, query)}", "payload": body}
    return "send", arguments, lambda status, body: {"code": status, "text": _text(body)}


def toolkit_client(api, method, path, query, body):
    """As LangChain's requests toolkit: one tool for each method, and no status."""
    url = _url(api, path, query | {"api_key": TOKEN})
    has_body = method in ("POST", "PUT", "PATCH")
    arguments = {"text": json.dumps({"url": url, "data": body or {}})} if has_body else {"url": url}
    return f"requests_{method.lower()}", arguments, lambda _, body: "" if body is None else body


CLIENTS = [envelope_client, text_client, text_body_client, toolkit_client]


def perform(api, client, requests):
    """Return the recorded calls of these requests, which change the API's data."""
    calls = []
    for request in requests:
        name, arguments, worded = client(api, *request)
        calls.append(ToolCall(name, arguments, worded(*api.handle(*request)), answered=True))
    return calls


def requests_of(api, seed, writes=2):
    chance = random.Random(f"{api.number}/{seed}")
    return [api.look(), *(request for _ in range(writes) for request in api.plan(chance))]


@contextmanager
def serving():
    """Run a loopback server for whichever API is set as its `api`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            url, sent = (
                urlsplit(self.path),
                self.rfile.read(int(self.headers["Content-Length"] or 0)),
            )
            query = {name: value for name, value in parse_qsl(url.query) if name != "api_key"}
            status, body = server.api.handle(
                self.command, url.path, query, json.loads(sent or "{}")
            )
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(_text(body).encode())

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
