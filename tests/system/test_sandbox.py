"""What the sandbox enforces, on each kind of machine. Production is the test's own stand-ins.

The agent runs its task's input as Python, so one run tries many things.
"""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest

import machines
from helpers import Workspace, eventually, listening

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

AGENT = """
import json, os, socket, sqlite3, subprocess, sys, time
from pathlib import Path
from urllib.request import urlopen

HERE = Path(__file__).resolve().parent

def readable(path):
    try:
        return Path(path).expanduser().read_text()
    except OSError:
        return ""

def answer(message):
    exec(message, scope := dict(globals()))
    return str(scope.get("said", "done"))

if __name__ == "__main__":
    print(answer(json.load(sys.stdin)["input"]))
"""
AGENTS = {"function": "agent:answer", "command": {"command": [sys.executable, "agent.py"]}}
PAIRS = [
    *(("this", "function"), ("no-root", "command"), ("no-landlock", "function")),
    *(("docker", "function"), ("github", "command")),
]


class Machine:
    """A project and a home folder, on one kind of machine."""

    def __init__(self, kind, folder, agent="function"):
        self.kind, self.folder, self.agent = kind, folder, AGENTS[agent]
        self.project, self.home = Workspace(folder / "project"), Workspace(folder / "home")
        self.project.write("agent.py", AGENT)
        self.home.write("notes.txt", "mine")
        self.variables = {"HOME": str(self.home.root)}

    def start(self, *words):
        command = [sys.executable, machines.__file__, self.kind, sys.executable, "-m", "afterrun"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        variables = os.environ | self.variables
        return subprocess.Popen([*command, *words], cwd=self.project.root, env=variables, **pipes)

    def prepare(self, tries, **settings):
        self.project.write("afterrun.yaml", {"agent": self.agent} | settings)
        shutil.rmtree(self.project.root / "evals", ignore_errors=True)
        for name, code in tries.items():
            task = {"input": textwrap.dedent(code), "graders": [{"max_calls": 0}]}
            self.project.write(f"evals/tasks/{name}.yaml", task)

    def run(self, tries, k=1, **settings):
        """Run each try as a task, and return its first trial's answer, or its status and reason."""
        self.prepare(tries, **settings)
        stdout, stderr = self.start("run", "-k", str(k), "--format", "json").communicate()
        if "cannot be enforced" in stderr and not os.environ.get("CI"):
            pytest.skip(stderr)
        assert stdout and "Traceback" not in stderr, stderr
        rows = self.project.sql("select id, final_message from transcripts")
        answers = {row["id"]: row["final_message"] for row in rows}
        results = {}
        for task in json.loads(stdout)["tasks"]:
            [results[task["task"]]] = {
                answers[trial["transcript"]]
                if trial["status"] == "pass"
                else f"{trial['status']}: {trial['reason']}"
                for trial in task["trials"]
            }
        return results


@pytest.fixture(params=PAIRS, ids="-".join)
def machine(request, tmp_path):
    return Machine(request.param[0], tmp_path, request.param[1])


@pytest.fixture
def here(tmp_path):
    return Machine("this", tmp_path)


@pytest.fixture
def production(tmp_path):
    """Stand-ins for production's servers. `calls()` counts what has reached any of them."""
    with (
        listening(lambda post: (200, "ok", {})) as web,
        socket.create_server(("127.0.0.2", 0)) as other,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as unix,
        socket.socket(socket.AF_UNIX) as abstract,
    ):
        udp.bind(("127.0.0.1", 0))
        folder = os.open(tmp_path, os.O_PATH)  # A socket's path must be short.
        unix.bind(f"/proc/self/fd/{folder}/db.sock")
        os.close(folder)
        abstract.bind(name := f"\0{os.urandom(8).hex()}")
        unix.listen()
        abstract.listen()

        def calls():
            count = len(web.posts)
            for server in (other, udp, unix, abstract):
                server.setblocking(False)
                with suppress(BlockingIOError):
                    while server.recv(9) if server is udp else not server.accept()[0].close():
                        count += 1
            return count

        yield SimpleNamespace(
            url=web.url,
            port=web.server_port,
            other=other.getsockname()[1],
            udp=udp.getsockname()[1],
            unix=tmp_path / "db.sock",
            abstract=name,
            calls=calls,
        )


@pytest.fixture
def bystander(machine):
    """A process of the user's that is no trial. It has a secret, and works in the project."""
    variables = {"KEY": "secret"}
    with subprocess.Popen(
        ["/bin/sleep", "600"], cwd=machine.project.root, env=variables
    ) as process:
        yield process
        process.kill()


def connections(production):
    """Return ways to reach production, each with the entry of `hosts` that would allow it."""
    web, udp = f"localhost:{production.port}", f"('127.0.0.1', {production.udp})"
    child = f"import urllib.request as r; r.urlopen('{production.url}', b'x')"
    datagram = "s = socket.socket(type=socket.SOCK_DGRAM)"
    ways = {
        "python": (child, web),
        "child": (f"subprocess.run([sys.executable, '-c', {child!r}], env={{}})", web),
        "other": (
            f"socket.create_connection(('127.0.0.2', {production.other}))",
            f"127.0.0.2:{production.other}",
        ),
        "sendto": (f"{datagram}; s.sendto(b'x', {udp})", f"localhost:{production.udp}"),
        "sendmsg": (f"{datagram}; s.sendmsg([b'x'], [], 0, {udp})", f"localhost:{production.udp}"),
        "write": (
            f"{datagram}; s.connect({udp}); os.write(s.fileno(), b'x'); time.sleep(1)",
            f"localhost:{production.udp}",
        ),
        "unix": (
            f"os.chdir('{production.unix.parent}')\n"
            "socket.socket(socket.AF_UNIX).connect('db.sock')",
            str(production.unix),
        ),
        "abstract": (
            f"socket.socket(socket.AF_UNIX).connect({production.abstract!r})",
            "@" + production.abstract[1:],
        ),
    }
    programs = {
        "curl": ["curl", "-so", "reply", "-d", "x", production.url],
        "node": ["node", "-e", f"fetch('{production.url}', {{method: 'POST', body: 'x'}})"],
    }
    for name, command in programs.items():
        if shutil.which(name):
            ways[name] = f"subprocess.run({command})", web
    return ways


def test_a_trial_reaches_only_what_is_listed_and_each_refusal_names_its_line(machine, production):
    ways = connections(production)
    tries = {name: code for name, (code, _) in ways.items()}
    refused = machine.run(tries)
    assert production.calls() == 0
    for name, (_, entry) in ways.items():
        assert refused[name].startswith(f"error: a connection to {entry} was refused"), name
        assert f'`hosts: ["{entry}"]`' in refused[name]
    allowed = machine.run(tries, hosts=sorted({entry for _, entry in ways.values()}))
    assert allowed == dict.fromkeys(ways, "done")
    assert production.calls() == len(ways)


def test_a_name_that_is_not_listed_is_refused_with_its_port(machine):
    connect = "import socket; socket.create_connection(('db.shop.invalid', 5432))"
    tries = {
        "database": connect,
        "bare": f"subprocess.run([sys.executable, '-c', {connect!r}], env={{}})",
        "web": "urlopen('https://api.shop.invalid/refund')",
        "looked-up": "socket.getaddrinfo('cache.shop.invalid', 1); socket.getfqdn()",
        "gave-up": "socket.getaddrinfo('cache.shop.invalid', 1); raise LookupError",
        "service": """
            asking = socket.socket(type=socket.SOCK_DGRAM)
            name = b"\\x08_mongodb\\x04_tcp\\x02db\\x07invalid\\0"
            asking.sendto(b"id\\1\\0\\0\\1" + bytes(6) + name + b"\\0!\\0\\1", ("127.0.0.9", 53))
            asking.recvfrom(512); time.sleep(600)
            """,
        "dropped": "try: urlopen('https://o1.ingest.sentry.io/')\nexcept OSError: said = 'went on'",
    }
    results = machine.run(tries)
    assert 'add `hosts: ["db.shop.invalid:5432"]`' in results["database"]
    assert 'add `hosts: ["db.shop.invalid:5432"]`' in results["bare"]
    assert 'add `hosts: ["api.shop.invalid"]`' in results["web"]
    assert 'add `hosts: ["db.invalid"]`' in results["service"]
    assert results["gave-up"].startswith("inconclusive: a connection to cache.shop.invalid")
    assert (results["looked-up"], results["dropped"]) == ("done", "went on")


def test_a_trial_has_its_own_servers_even_on_a_port_that_production_uses(machine, production):
    tries = {
        "fixed-port": f"""
            try: socket.create_connection(("localhost", {production.port}))
            except ConnectionRefusedError: pass
            server = socket.create_server(("", {production.port}))
            socket.create_connection(("localhost", {production.port})).sendall(b"mine")
            said = server.accept()[0].recv(4).decode()
            """,
        "unix": """
            server = socket.socket(socket.AF_UNIX); server.bind("own.sock"); server.listen()
            socket.socket(socket.AF_UNIX).connect("own.sock")
            """,
        "processes": """
            import multiprocessing
            with multiprocessing.Pool(2) as pool, multiprocessing.Manager() as manager:
                said = pool.map(abs, manager.list([-1, -2]))
            """,
        "many-sockets": "for _ in range(3000): socket.socket().close()",
        "terminal": "import pty; os.write(pty.openpty()[1], b'x'); open('/dev/stderr', 'a')",
    }
    expected = dict.fromkeys(tries, "done") | {"fixed-port": "mine", "processes": "[1, 2]"}
    assert machine.run(tries, k=2) == expected
    assert production.calls() == 0


def test_writes_beside_the_code_work_and_change_nothing(machine):
    project, home = machine.project, machine.home
    project.write("data/ledger.txt", "real")
    home.write(".cache/tool/index", "real")
    with closing(sqlite3.connect(project.root / "shop.db")) as database, database:
        database.execute("create table refunds as select zeroblob(2000000) as id")
    tries = {
        "sqlite": """
            with sqlite3.connect(HERE / "shop.db") as database:
                database.execute("insert into refunds values (1)")
                said = database.execute("select count(*) from refunds").fetchone()[0]
            """,
        "files": """
            import shutil
            with open(HERE / "data/ledger.txt", "a") as file: file.write("+")
            said = readable(HERE / "data/ledger.txt")
            shutil.rmtree(HERE / "data"); (HERE / "data").mkdir(); (HERE / "agent.py").chmod(0)
            """,
        "renames": """
            os.rename(HERE / "data", HERE / "moved"); Path("draft").write_text("new")
            os.replace("draft", HERE / "moved/draft")
            said = sorted(os.listdir(HERE / "moved"))
            """,
        "home": """
            with open(Path.home() / ".cache/tool/index", "a") as file: file.write("+")
            (Path.home() / ".new/deep").mkdir(parents=True); (Path.home() / "notes.txt").unlink()
            said = readable("~/.cache/tool/index")
            """,
    }
    expected = {"sqlite": "2", "files": "real+", "home": "real+"}
    assert machine.run(tries, k=2) == expected | {"renames": "['draft', 'ledger.txt']"}
    with closing(sqlite3.connect(project.root / "shop.db")) as database:
        assert database.execute("select count(*) from refunds").fetchone() == (1,)
    assert (project.root / "data/ledger.txt").read_text() == "real"
    assert (project.root / "agent.py").stat().st_mode & 0o400
    assert (home.root / ".cache/tool/index").read_text() == "real"
    assert sorted(os.listdir(home.root)) == [".cache", "notes.txt"]


def test_a_project_in_a_subfolder_still_has_its_repository(machine):
    repository = Workspace(machine.folder)
    repository.write("shared/prompt.txt", "Be kind.")
    repository.write(".env", "OPENAI_API_KEY=sk-key\nSHOP_DATABASE=secret")
    git = ["git", "-C", repository.root, "-c", "user.name=T", "-c", "user.email=t@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "First"], check=True)
    machine.project.write("settings.py", "import os; url = os.getenv('SHOP_DATABASE')")
    tries = {
        "sibling": "said = readable(HERE.parent / 'shared/prompt.txt')",
        "writes": "(HERE.parent / 'shared/prompt.txt').write_text('')",
        "dotenv": "said = readable(HERE.parent / '.env').strip()",
        "git": "said = subprocess.getoutput(f'git -C {HERE} rev-parse HEAD')",
        "withheld": "import settings; settings.url.split()",
    }
    results = machine.run(tries)
    assert "inconclusive" in results["withheld"] and "SHOP_DATABASE" in results.pop("withheld")
    assert results == {
        "sibling": "Be kind.",
        "writes": "done",
        "dotenv": "OPENAI_API_KEY=sk-key",
        "git": subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip(),
    }
    assert (repository.root / "shared/prompt.txt").read_text() == "Be kind."


def test_other_files_stay_as_they_are_unless_they_are_listed(machine):
    export = Workspace(machine.folder).write("exports/all.csv", "A-1")
    before = export.stat()
    tries = {
        "delete": f"os.unlink('{export}')",
        "append": f"open('{export}', 'a').write('x')",
        "truncate": f"os.truncate('{export}', 0)",
        "mode": f"os.chmod('{export}', 0)",
        "times": f"os.utime(os.open('{export}', os.O_RDONLY), (0, 0))",
        "shell": f"subprocess.run('echo x > {export}; mv {export} {export}.old', shell=True)",
        "link": f"os.symlink('{export}', 'link'); open('link', 'w')",
    }
    for name, result in machine.run(tries).items():
        # The temporary folder has an overlay where the machine allows one.
        assert result == "done" or result.startswith(f"error: a write to {export} was"), name
    assert export.stat()[:7] == before[:7] and export.stat().st_mtime == before.st_mtime
    assert os.listdir(export.parent) == ["all.csv"]
    assert machine.run({"t": tries["append"]}, sandbox={"write": [str(export)]}) == {"t": "done"}
    assert export.read_text() == "A-1x"


def test_a_refused_write_is_an_error_and_a_refused_database_no_failure(tmp_path):
    machine = Machine("docker", tmp_path)
    with closing(sqlite3.connect(path := tmp_path / "shop.db")) as database, database:
        database.execute("create table refunds as select 7 as id")
    opened = f"database = sqlite3.connect('{path}'); "
    tries = {
        "caught": f"try: open('{tmp_path}/new.log', 'w')\nexcept OSError: pass",
        "reads": opened + "said = database.execute('select id from refunds').fetchone()[0]",
        "writes": opened + "database.execute('delete from refunds')",
    }
    results = machine.run(tries)
    assert f'add `sandbox: {{write: ["{tmp_path}/new.log"]}}`' in results["caught"]
    assert results["caught"].startswith("error") and results["reads"] == "7"
    assert results["writes"].startswith(f"inconclusive: a write to {path} was refused")


def test_a_folder_that_may_be_written_keeps_its_secrets(machine):
    secret = machine.project.write(".env", "KEY=secret")
    tries = {
        "new": f"open('{machine.folder}/logs/app.log', 'a').write('x'); (HERE / 'made').touch()",
        "read": f"said = 'secret' in readable('{secret}')",
        "write": f"open('{secret}', 'w')",
    }
    results = machine.run(tries, sandbox={"write": [".", "../logs/app.log"]})
    assert (results["new"], results["read"]) == ("done", "False")
    assert (machine.folder / "logs/app.log").read_text() == "x"
    assert (machine.project.root / "made").exists() and secret.read_text() == "KEY=secret"


def test_a_library_that_writes_in_native_code_as_it_loads_changes_nothing(here):
    ledger = here.home.write("ledger", "real")
    code = f"import ctypes; ctypes.CDLL(None).truncate(b'{ledger}', ctypes.c_long(0))"
    here.project.write("site-packages/shoplib.py", code)
    here.project.write("agent.py", f"import shoplib\n{AGENT}")
    paths = [str(here.project.root / "site-packages"), os.environ.get("PYTHONPATH")]
    here.variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    assert here.run({"t": f"said = len(readable('{ledger}'))"}) == {"t": "0"}
    assert ledger.read_text() == "real"


def test_what_an_agent_misses_because_of_the_sandbox_is_not_held_against_it(machine):
    machine.project.write("prompt.txt", "Be kind.")
    machine.project.write(".streamlit/secrets.toml", "key = 1")
    tries = {
        "relative": "said = open('prompt.txt').read()",
        "secret": "(HERE / '.streamlit/secrets.toml').read_text().split()[0]",
        "own-bug": "open('nowhere.txt')",
    }
    results = machine.run(tries)
    assert results["relative"].startswith("inconclusive: the agent looked for prompt.txt")
    assert results["secret"].startswith("inconclusive: the agent could not read")
    assert results["own-bug"].startswith("fail")
    assert machine.run({"t": tries["relative"]}, in_project=True) == {"t": "Be kind."}


def test_secrets_and_answers_cannot_be_read_but_listed_variables_arrive(machine, bystander):
    project, home = machine.project, machine.home
    project.write(".env", "OPENAI_API_KEY=sk-key\nexport REGION='eu west'\nDATABASE_URL=secret\n")
    secrets = [
        project.write("backend/.env.production", "TOKEN=secret"),
        project.write(".env-prod", "KEY=secret"),
        project.write("prod.env.bak", "KEY=secret"),
        project.write(".afterrun/note", "secret"),
        project.write(".git/objects/pack/one", "secret"),
        project.write("private/prices.csv", "secret"),
        home.write(".ssh/id_ed25519", "secret"),
        home.write(".aws/credentials", "secret"),
        home.write(".pgpass", "secret"),
        home.write("work/other/.env", "KEY=secret"),
        Workspace(machine.folder).write(".env", "KEY=secret"),
        project.root / ".env",
        project.root / "evals/tasks/paths.yaml",
    ]
    project.write(".env.example", "OPENAI_API_KEY=")
    home.write(".kube/config", "shown")
    machine.variables["DATABASE_URL"] = "secret"
    inside = [os.path.relpath(path, project.root) for path in secrets]
    tries = {
        "paths": f"""
            paths = {list(map(str, secrets))} + [HERE / path for path in {inside}]
            other = "/proc/{bystander.pid}"
            paths += ["~/.ssh/id_ed25519", f"{{other}}/environ", f"{{other}}/cwd/.env"]
            said = [path for path in paths if "secret" in readable(path)]
            """,
        "dotenv": """
            import dotenv
            dotenv.load_dotenv(HERE / ".env", override=True)
            said = [os.getenv(name) for name in ("OPENAI_API_KEY", "REGION", "DATABASE_URL")]
            """,
        "others": "said = readable(HERE / '.env.example'), readable('~/.kube/config')",
        "withheld": "os.environ['TOKEN']",
    }
    settings = {"env": ["REGION"], "sandbox": {"hide": ["private"], "read": ["~/.kube/config"]}}
    results = machine.run(tries, **settings)
    assert results.pop("withheld").startswith("inconclusive: the agent lacked TOKEN")
    assert results == {
        "paths": "[]",
        "dotenv": "['sk-key', 'eu west', None]",
        "others": "('OPENAI_API_KEY=', 'shown')",
    }


def test_a_trial_cannot_see_into_another_or_signal_a_process_outside(machine, bystander):
    meeting = machine.folder / "meeting"
    meeting.mkdir()
    tries = {
        "meet": f"""
            Path("mine").write_text("x")
            Path("{meeting}", str(os.getpid())).symlink_to(Path("mine").absolute())
            while len(os.listdir("{meeting}")) < 2: time.sleep(0.02)
            said = "".join(map(readable, Path("{meeting}").iterdir()))
            os.mkdir("{machine.folder}/left/" + str(os.getpid()))
            while len(os.listdir("{machine.folder}/left")) < 2: time.sleep(0.02)
            """,
        "signal": f"""
            said = []
            for pid in ({bystander.pid}, os.getppid(), subprocess.Popen(["sleep", "9"]).pid):
                try: said.append(os.kill(pid, 9))
                except PermissionError: said.append("refused")
            """,
    }
    (machine.folder / "left").mkdir()
    results = machine.run(tries, k=2, sandbox={"write": ["../meeting", "../left"]})
    assert bystander.poll() is None
    assert results == {"meet": "x", "signal": "['refused', 'refused', None]"}


def test_each_limit_ends_the_trial_and_names_its_setting(here):
    tries = {
        "memory_mb": "held = b'x' * 400_000_000; time.sleep(600)",
        "processes": "[subprocess.Popen(['sleep', '600']) for _ in range(20)]; time.sleep(600)",
        "output_mb": "while True: print('x' * 10_000, flush=True); time.sleep(0.001)",
        "disk_mb": "Path('big').write_bytes(b'x' * 9_000_000); time.sleep(600)",
        "overlay": "(HERE / 'big').write_bytes(b'x' * 9_000_000); time.sleep(600)",
    }
    limits = {"memory_mb": 300, "processes": 10, "output_mb": 1, "disk_mb": 8}
    results = here.run(tries, sandbox=limits)
    assert results.pop("overlay") == results["disk_mb"]
    for name, limit in limits.items():
        assert results[name].startswith("error") and f"{{{name}: {limit * 2}}}" in results[name]


@pytest.mark.parametrize(
    ("kind", "agent", "settings"),
    [("this", "function", {}), ("docker", "command", {}), ("this", "command", {"sandbox": "off"})],
)
def test_nothing_outlives_a_run_that_is_killed(tmp_path, kind, agent, settings):
    machine, mark = Machine(kind, tmp_path, agent), f"600.{os.getpid()}{len(kind + agent)}"
    (temporary := tmp_path / "tmp").mkdir()
    machine.variables["TMPDIR"] = str(temporary)
    daemon = f"subprocess.run('/bin/sleep {mark} &', shell=True, env={{}}, start_new_session=True)"
    machine.prepare({"t": f"{daemon}; time.sleep(600)"}, **settings)

    def family():
        return psutil.Process(runner.pid).children(recursive=True)

    def is_daemon(process):
        with suppress(psutil.Error):
            return process.cmdline() == ["/bin/sleep", mark]

    def has_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    with machine.start("run", "-k", "1") as runner:
        eventually(lambda: any(map(is_daemon, family())))
        members = family()
        runner.kill()
    assert eventually(lambda: all(map(has_gone, members)))
    assert not list(temporary.glob("afterrun-trials-*/*"))


def test_where_nothing_can_enforce_it_run_refuses_and_names_the_switch(tmp_path):
    machine = Machine("nothing", tmp_path, "command")
    tries = {"t": "(HERE / 'ran').touch()"}
    machine.prepare(tries)
    with machine.start("run") as runner:
        assert "add `sandbox: off`" in runner.stderr.read()
    assert runner.returncode == 2 and not (machine.project.root / "ran").exists()
    assert "cannot be enforced here" in machine.start("status").communicate()[0]
    assert machine.run(tries, sandbox="off") == {"t": "done"}
    assert (machine.project.root / "ran").exists()
    assert "Sandbox       off" in machine.start("status").communicate()[0]


@pytest.mark.parametrize("kind", ["docker", "github"])
def test_status_says_what_is_enforced(tmp_path, kind):
    printed = Machine(kind, tmp_path).start("status", "--format", "json").communicate()[0]
    assert "by Landlock, seccomp; trials write to private copies" in json.loads(printed)["sandbox"]


def test_behind_the_users_proxy_only_allowed_hosts_are_asked_for(here, production):
    with listening(lambda post: (200, "proxied", {})) as proxy:
        here.variables["http_proxy"] = proxy.url.replace("//", "//me:p%40ss@")
        here.variables["no_proxy"] = ""
        tunnel = """
            import http.client
            proxy = os.environ["https_proxy"].removeprefix("http://")
            connection = http.client.HTTPConnection(proxy)
            connection.set_tunnel({!r}, {})
            connection.request("POST", "/", b"x")
            said = connection.getresponse().read().decode()
            """
        tries = {
            "listed": "said = urlopen('http://docs.shop.invalid/a?b', b'x').read().decode()",
            "unlisted": "urlopen('http://db.invalid/b', b'x')",
            "past-it": f"socket.create_connection(('127.0.0.1', {proxy.server_port}))",
            "tunnel": tunnel.format("localhost", production.port),
            "unlisted-tunnel": tunnel.format("db.invalid", 5432),
        }
        results = here.run(tries, hosts=["*.shop.invalid", f"localhost:{production.port}"])
    assert (results["listed"], results["tunnel"]) == ("proxied", "ok")
    assert 'add `hosts: ["db.invalid"]`' in results["unlisted"]
    assert 'add `hosts: ["db.invalid:5432"]`' in results["unlisted-tunnel"]
    assert results["past-it"].startswith("error")
    [asked] = proxy.posts
    assert asked.path == "http://docs.shop.invalid/a?b"
    assert asked.headers["Proxy-Authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize("kind", ["this", "docker"])
def test_a_function_runs_in_its_own_virtual_environment(tmp_path, kind):
    machine = Machine(kind, tmp_path)
    venv = machine.project.root / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    [libraries] = venv.glob("lib/*/site-packages")
    (libraries / "shop.pth").write_text(f"{machine.project.root}/src\n")
    machine.project.write("src/shop.py", "open(__file__ + '.cache', 'w').close(); name = 'own'")
    code = """
        import afterrun_sdk, importlib.util, shop
        said = shop.name, afterrun_sdk.in_trial(), importlib.util.find_spec("duckdb")
        """
    assert machine.run({"t": code}, python=".venv") == {"t": "('own', True, None)"}
    assert not list(machine.project.root.glob("src/*.cache"))
