"""Small services with real logic, in different styles, and seeded traffic for each.

The learner sees only their calls. Their own data is the truth that environments are held against.
"""

import copy
import random
import zlib
from datetime import UTC, datetime, timedelta

from afterrun.model.transcript import Message, ToolCall, Transcript

PEOPLE = ["Ana Lima", "Bruno Keller", "Chidi Okafor", "Dara Novak", "Emil Sato", "Farah Diaz"]


class Refused(Exception):
    pass


class World:
    """The base of the services below.

    A subclass's `visit` is a generator. It yields the user's message and then calls, and is sent
    each call's result.
    """

    def __init__(self):
        self.chance = random.Random(7)
        self.clock = datetime(2026, 3, 1, tzinfo=UTC)
        self.user = None
        self.data = self.stock()

    def now(self):
        return self.clock.strftime("%Y-%m-%dT%H:%M:%SZ")

    def call(self, name, arguments):
        self.clock += timedelta(seconds=self.chance.randint(1, 50))
        try:
            result = copy.deepcopy(getattr(self, name)(**copy.deepcopy(arguments)))
        except Refused as refusal:
            return ToolCall(name, arguments, None, str(refusal), answered=True)
        return ToolCall(name, arguments, result, answered=True)

    def converse(self, number, person=None, rename=str):
        chance = random.Random(number)
        person = number % 12 if person is None else person
        self.user, started = self.user_id(person), self.clock
        visit, calls = self.visit(chance, person), []
        step = next(visit)
        said, step = step, next(visit)
        try:
            while True:
                calls.append(self.call(*step))
                step = visit.send(calls[-1].result)
        except StopIteration:
            pass
        steps = [Message("assistant", None, [c]) for c in calls]
        for call in calls:
            call.name = rename(call.name)
        messages = [Message("user", said), *steps, Message("assistant", "Done.")]
        return Transcript(
            f"t{number}", user_id=self.user, started_at=started, messages=messages, input=said
        )

    def user_id(self, person):
        return f"user-{400 + person}"

    @classmethod
    def tools(cls):
        return [n for n in vars(cls) if n[0] != "_" and n not in ("stock", "visit", "user_id")]


class Library(World):
    """A service with camelCase, numbers for ids, an envelope, and refusals as results."""

    def stock(self):
        members = {
            n: {
                "id": n,
                "fullName": PEOPLE[n % 6],
                "email": f"reader{n}@mail.test",
                "tier": "basic",
                "suspended": n % 6 == 5,
            }
            for n in range(1, 13)
        }
        books = {
            n: {
                "id": n,
                "title": f"Volume {chr(64 + n)}",
                "genre": ["poetry", "history"][n % 2],
                "copies": n % 5 * 9,
            }
            for n in range(1, 21)
        }
        return {"members": members, "books": books, "loans": {}}

    def _ok(self, data):
        digest = zlib.crc32(repr(data).encode())
        return {"success": True, "data": data, "requestId": f"req_{digest:08x}"}

    def _no(self, why):
        return {"success": False, "error": why}

    def getMember(self, memberId):
        found = self.data["members"].get(memberId)
        return self._ok(found) if found else self._no(f"Member {memberId} not found")

    def findMemberByEmail(self, email):
        found = [m for m in self.data["members"].values() if m["email"] == email]
        return self._ok(found[0]) if found else self._no("No such member")

    def getBook(self, bookId):
        found = self.data["books"].get(bookId)
        return self._ok(found) if found else self._no(f"Book {bookId} not found")

    def listLoans(self, memberId):
        loans = [one for one in self.data["loans"].values() if one["memberId"] == memberId]
        return {"success": True, "data": loans, "count": len(loans)}

    def createLoan(self, memberId, bookId):
        book = self.data["books"][bookId]
        if self.data["members"][memberId]["suspended"]:
            return self._no("Member is suspended")
        if not book["copies"]:
            return self._no("No copies left")
        book["copies"] -= 1
        key = f"LN-{self.chance.randint(10000, 99999)}"
        loan = {"loanId": key, "memberId": memberId, "bookId": bookId, "state": "open"}
        self.data["loans"][key] = loan | {"renewals": 0, "createdAt": self.now()}
        return self._ok(self.data["loans"][key])

    def renewLoan(self, loanId):
        loan = self.data["loans"][loanId]
        if loan["state"] != "open":
            return self._no(f"Loan {loanId} is {loan['state']}")
        loan["renewals"] += 1
        return self._ok(loan)

    def closeLoan(self, loanId):
        loan = self.data["loans"][loanId]
        if loan["state"] != "open":
            return self._no(f"Loan {loanId} is {loan['state']}")
        loan["state"] = "returned"
        return {"success": True}

    def updateMember(self, memberId, changes):
        self.data["members"][memberId].update(changes)
        return self._ok(self.data["members"][memberId])

    def openingHours(self):
        return {"weekdays": "9:00-18:00", "saturday": "10:00-14:00"}

    def visit(self, chance, person):
        member, book = person + 1, person + chance.choice([3, 7])
        yield f"I am reader{member}@mail.test, member {member}. Book {person + 3} or {person + 7}?"
        if chance.random() < 0.5:
            yield "findMemberByEmail", {"email": f"reader{member}@mail.test"}
        else:
            yield "getMember", {"memberId": member}
        if chance.random() < 0.2:
            yield chance.choice([("openingHours", {}), ("getBook", {"bookId": 9077})])
        loans = (yield "listLoans", {"memberId": member})["data"]
        if loans and chance.random() < 0.6:
            yield (
                chance.choice(["renewLoan", "closeLoan"]),
                {"loanId": chance.choice(loans)["loanId"]},
            )
        elif chance.random() < 0.8:
            yield "getBook", {"bookId": book}
            yield "createLoan", {"memberId": member, "bookId": book}
            yield "getBook", {"bookId": book}
        else:
            yield (
                "updateMember",
                {"memberId": member, "changes": {"tier": chance.choice(["gold", "silver"])}},
            )
        if chance.random() < 0.7:
            yield "listLoans", {"memberId": member}


class Bank(World):
    """A service with Portuguese names, raised errors, arithmetic and answers that differ by user.

    One of its calls writes two records.
    """

    def stock(self):
        return {
            "contas": {
                f"CC-{n}{kind}": {
                    "numero": f"CC-{n}{kind}",
                    "titular": self.user_id(n - 70),
                    "saldo": round(self.chance.uniform(900, 3000), 2),
                    "situacao": "bloqueada"
                    if (n, kind) in [(71, 2), (75, 2), (78, 2)]
                    else "ativa",
                    "movimentos": [],
                }
                for n in range(70, 82)
                for kind in (1, 2)
            },
            "perfis": {
                self.user_id(n): {"nome": PEOPLE[n % 6], "idioma": "pt", "avisos": True}
                for n in range(12)
            },
        }

    def _conta(self, numero, ativa=False):
        if numero not in self.data["contas"]:
            raise Refused(f"Conta {numero} não encontrada")
        if ativa and self.data["contas"][numero]["situacao"] != "ativa":
            raise Refused("Conta bloqueada")
        return self.data["contas"][numero]

    def minhas_contas(self):
        mine = [c for c in self.data["contas"].values() if c["titular"] == self.user]
        return [{name: c[name] for name in ("numero", "titular", "situacao")} for c in mine]

    def extrato(self, conta):
        return self._conta(conta)

    def meu_perfil(self):
        return self.data["perfis"][self.user]

    def definir_idioma(self, idioma):
        self.data["perfis"][self.user]["idioma"] = idioma
        return "ok"

    def sacar(self, conta, valor):
        found = self._conta(conta, ativa=True)
        if valor > found["saldo"]:
            raise Refused("Saldo insuficiente")
        found["saldo"] = round(found["saldo"] - valor, 2)
        found["movimentos"].append({"tipo": "saque", "valor": -valor, "em": self.now()})
        return {"conta": conta, "saldo": found["saldo"]}

    def transferir(self, origem, destino, valor):
        source, target = self._conta(origem, ativa=True), self._conta(destino)
        if valor > source["saldo"]:
            raise Refused("Saldo insuficiente")
        source["saldo"] = round(source["saldo"] - valor, 2)
        target["saldo"] = round(target["saldo"] + valor, 2)
        return {"ok": True, "protocolo": f"TX{self.chance.randint(10**7, 10**8 - 1)}"}

    def visit(self, chance, person):
        yield "Preciso de ajuda com as minhas contas."
        if chance.random() < 0.3:
            yield "meu_perfil", {}
            yield "definir_idioma", {"idioma": chance.choice(["en", "es", "fr"])}
            yield "meu_perfil", {}
            return
        one, other = chance.sample([c["numero"] for c in (yield "minhas_contas", {})], 2)
        amount = chance.choice(
            [chance.randint(5, 90), chance.randint(5, 90) + 0.5, 20, chance.randint(7000, 9000)]
        )
        if chance.random() < 0.1:
            yield "extrato", {"conta": "CC-000"}
        yield "extrato", {"conta": one}
        if chance.random() < 0.5:
            yield "sacar", {"conta": one, "valor": amount}
        else:
            yield "extrato", {"conta": other}
            yield "transferir", {"origem": one, "destino": other, "valor": amount}
            yield "extrato", {"conta": other}
        yield "extrato", {"conta": one}


class Depot(World):
    """A service with a composite key, ids under other names, filters, a delete and text replies."""

    def stock(self):
        levels = {
            (f"P{100 + n}", site): {
                "part": f"P{100 + n}",
                "site": site,
                "on_hand": self.chance.randint(40, 90),
                "bin": f"{site[0].upper()}-{n}",
            }
            for n in range(12)
            for site in ("lyon", "porto")
        }
        holds = {
            f"h_{n:04x}c": {
                "ref": f"h_{n:04x}c",
                "part": f"P{100 + n % 12}",
                "units": n % 7 + 1,
                "priority": ["low", "high"][n // 12 % 2],
            }
            for n in range(4000, 4072)
        }
        return {"levels": levels, "holds": holds}

    def _level(self, sku, warehouse):
        if (sku, warehouse) not in self.data["levels"]:
            raise Refused("no such stock level")
        return self.data["levels"][sku, warehouse]

    def stock_get(self, sku, warehouse):
        return {"result": {"level": self._level(sku, warehouse)}}

    def stock_adjust(self, sku, warehouse, delta, reason):
        if reason not in ("count", "damage", "delivery"):
            raise Refused("invalid reason")
        self._level(sku, warehouse)["on_hand"] += delta
        return f"{sku} in {warehouse} now has {self._level(sku, warehouse)['on_hand']} units"

    def holds_search(self, sku, priority=None, min_units=None):
        found = [
            hold
            for hold in self.data["holds"].values()
            if hold["part"] == sku
            and priority in (None, hold["priority"])
            and hold["units"] >= (min_units or 0)
        ]
        return {"total": len(found), "results": found}

    def holds_delete(self, hold):
        del self.data["holds"][hold]
        return f"Hold {hold} was removed."

    def holds_add(self, sku, units, priority="low"):
        if units > 50:
            raise Refused("a hold is for at most 50 units")
        key = f"h_{self.chance.getrandbits(16) | 1 << 15:04x}c"
        self.data["holds"][key] = {"ref": key, "part": sku, "units": units, "priority": priority}
        return f"Placed hold {key}."

    def visit(self, chance, person):
        place = {"sku": f"P{100 + person}", "warehouse": chance.choice(["lyon", "porto"])}
        sku = {"sku": place["sku"]}
        yield f"About part {place['sku']}, in lyon or porto."
        if chance.random() < 0.4:
            yield "stock_get", place
            reason = chance.choice(["count", "damage", "delivery", "count", "other", "oops"])
            yield "stock_adjust", place | {"delta": chance.randint(-9, 9) or 3, "reason": reason}
            yield "stock_get", place
            return
        holds = (yield "holds_search", sku)["results"]
        if holds and chance.random() < 0.4:
            yield "holds_delete", {"hold": chance.choice(holds)["ref"]}
        else:
            wish = chance.choice([{}, {"priority": "high"}])
            yield "holds_add", sku | {"units": chance.choice([2, 5, 9, 14, 70])} | wish
        yield (
            "holds_search",
            sku
            | chance.choice([{}, {}, {"priority": "high"}, {"min_units": chance.randint(2, 6)}]),
        )


ARTICLES = {
    "Refunds": "A refund is paid within ten days of our receiving the returned goods.",
    "Passwords": "To reset a forgotten password, follow the link on the sign-in page.",
    "Invoices": "Invoices are sent monthly, and can be downloaded from the billing page.",
    "Shipping": "Parcels abroad take two weeks, and customs charges are the buyer's.",
}


class Helpdesk(World):
    """A service with lists inside records, document search and a field that the call chooses.

    One of its writes has an effect that no tool shows.
    """

    def stock(self):
        tickets = {
            f"T-{n}": {
                "key": f"T-{n}",
                "status": "closed" if n % 5 == 0 else "open",
                "queue": "general",
                "severity": "minor",
                "tags": ["web"],
                "comments": [],
                "updated_at": self.now(),
            }
            for n in range(500, 560)
        }
        return {"tickets": tickets, "mail": {}}

    def _touch(self, ticket_id):
        self.data["tickets"][ticket_id]["updated_at"] = self.now()
        return self.data["tickets"][ticket_id]

    def get_ticket(self, ticket_id):
        return self.data["tickets"].get(ticket_id) or f"Error: no such ticket {ticket_id}"

    def add_comment(self, ticket_id, text):
        if self.data["tickets"][ticket_id]["status"] == "closed":
            return "Error: the ticket is closed"
        comment = {"id": f"c{self.chance.randint(10**5, 10**6)}", "text": text, "at": self.now()}
        self._touch(ticket_id)["comments"].append(comment)
        return {"status": "ok"}

    def add_tag(self, ticket_id, tag):
        tags = self._touch(ticket_id)["tags"]
        tags += [tag] * (tag not in tags)
        return self.data["tickets"][ticket_id]

    def remove_tag(self, ticket_id, tag):
        ticket = self._touch(ticket_id)
        ticket["tags"] = [one for one in ticket["tags"] if one != tag]
        return ticket

    def set_field(self, ticket_id, field, value):
        self._touch(ticket_id)[field] = value
        return {"status": "ok"}

    def search_articles(self, query):
        def shared(title):
            return len(set(query.lower().split()) & set(ARTICLES[title].lower().split()))

        best = sorted(ARTICLES, key=shared, reverse=True)[:2]
        return {"hits": [{"title": t, "text": ARTICLES[t], "score": shared(t) / 7} for t in best]}

    def send_mail(self, to, body):
        self.data["mail"][len(self.data["mail"])] = {"to": to, "body": body}
        return "Queued."

    def visit(self, chance, person):
        ticket = {"ticket_id": f"T-{500 + person * 5 + chance.randint(0, 1)}"}
        question = chance.choice(
            [
                "when is a refund paid",
                "reset a forgotten password please",
                "where are invoices downloaded from",
            ]
        )
        yield f"About T-{500 + person * 5} or T-{501 + person * 5}: {question}?"
        if chance.random() < 0.4:
            yield "search_articles", {"query": question}
        tags = (yield "get_ticket", ticket)["tags"]
        yield chance.choice(
            [
                ("add_comment", ticket | {"text": f"The customer asked us this: {question}"}),
                ("add_tag", ticket | {"tag": chance.choice(["web", "vip", "billing"])}),
                ("remove_tag", ticket | {"tag": chance.choice(tags or ["web"])}),
                (
                    "set_field",
                    ticket
                    | chance.choice(
                        [
                            {"field": "queue", "value": "billing"},
                            {"field": "severity", "value": "major"},
                        ]
                    ),
                ),
                (
                    "send_mail",
                    {"to": f"person{person}@mail.test", "body": f"You asked us: {question}"},
                ),
            ]
        )
        yield "get_ticket", ticket


WORLDS = [Library, Bank, Depot, Helpdesk]
