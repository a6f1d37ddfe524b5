"""What the sandbox adds to a trial, with overlays and with copies.

python -m benchmarks.sandbox
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from afterrun.project.settings import Project
from afterrun.replay.sandbox.policy import Policy
from afterrun.replay.sandbox.process import Launcher

ROOT = Path(__file__).parent.parent
MACHINES = {"Overlays": "no-root", "Copies": "docker"}
CONNECTIONS = """
import socket, time
server = socket.create_server(("127.0.0.1", 0))
started = time.perf_counter()
for _ in range(500):
    socket.create_connection(server.getsockname()).close()
    server.accept()[0].close()
print((time.perf_counter() - started) / 500)
"""
WRITES = """
import time
started = time.perf_counter()
for number in range(500):
    open(str(number), "w").close()
print((time.perf_counter() - started) / 500)
"""


def seconds(work, repeats):
    def once():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return median(once() for _ in range(repeats))


def measure(root, repeats):
    """Return what the sandbox adds to a process, to a connection and to a new file, in seconds."""
    project = Project(root)
    launcher = Launcher(Policy(project, project.config()), 60)

    def sandboxed(*command):
        with launcher.start(list(command), "http://127.0.0.1:1/unused") as process:
            result = launcher.finish(process)
        assert result.status == 0 and not result.refusals, result
        return result.stdout

    def bare(*command):
        with tempfile.TemporaryDirectory() as folder:
            return subprocess.check_output(command, cwd=folder)

    def added(code):
        inside, outside = (float(run(sys.executable, "-c", code)) for run in (sandboxed, bare))
        return inside - outside

    start = seconds(lambda: sandboxed("true"), repeats) - seconds(lambda: bare("true"), repeats)
    return start, added(CONNECTIONS), added(WRITES)


def project_of(folder, files):
    """Make the example project, padded with source files of 8 KB."""
    shutil.copytree(ROOT / "examples/support", folder, ignore=shutil.ignore_patterns(".*"))
    for number in range(files - sum(len(names) for _, _, names in os.walk(folder))):
        path = folder / f"package{number // 25}" / f"module{number}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text("x = 1\n" * 1365)
    (folder / ".env").write_text("OPENAI_API_KEY=scripted\nDATABASE_URL=unused\n")
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=31, help="The median is shown.")
    parser.add_argument("--row", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.row:
        with tempfile.TemporaryDirectory() as folder:
            sizes = (30, 300, 3000)
            rows = [measure(project_of(Path(folder, str(n)), n), options.repeats) for n in sizes]
        starts = " | ".join(f"{start * 1000:.0f} ms" for start, _, _ in rows)
        calls = " | ".join(f"{median(row[n] for row in rows) * 1000:.2f} ms" for n in (1, 2))
        print(f"| {options.row} | {starts} | {calls} |")
        return
    print("| | 30 files | 300 files | 3,000 files | Each connection | Each new file |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    for name, kind in MACHINES.items():
        machine = [sys.executable, ROOT / "tests/machines.py", kind, sys.executable]
        subprocess.run([*machine, "-m", __spec__.name, *sys.argv[1:], "--row", name], check=True)


if __name__ == "__main__":
    main()
