"""Listed names are looked up for a trial, and no others.

The test runs itself in network and mount namespaces of its own, where it is the name server.
"""

import json
import os
import shutil
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from helpers import ROOT, Workspace, listening

ADDRESSES = {1: socket.inet_aton("127.0.0.9"), 28: socket.inet_pton(socket.AF_INET6, "::1")}
KNOWN = ("api.shop.test", "db.corp.test")
AGENT = """
import socket, subprocess

def answer(message):
    kind, host, port = message.split()
    if kind == "node":
        code = f"fetch('http://{host}:{port}', {{method: 'POST', body: 'x'}})"
        subprocess.run(["node", "-e", code], check=True)
    else:
        socket.create_connection((host, int(port))).close()
"""


def test_only_listed_names_reach_the_name_server(tmp_path):
    if not all(map(shutil.which, ("unshare", "ip", "node"))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs unshare, ip and Node")
    inside = ["unshare", "--map-root-user", "--net", "--mount"]
    if subprocess.run([*inside, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs user namespaces")
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"PYTHONPATH": paths.rstrip(os.pathsep)}
    printed = subprocess.check_output([*inside, sys.executable, __file__, tmp_path], env=variables)
    statuses, asked, posts = json.loads(printed)
    assert statuses.pop("other-port").startswith("error: a connection to db:7 was refused")
    assert statuses.pop("unlisted").startswith("error: a connection to api.bank.test:443 was")
    assert statuses == dict.fromkeys(("wildcard", "node", "short"), "pass: None")
    assert posts == 1
    assert set(KNOWN) <= set(asked) and not [name for name in asked if "bank" in name]


class NameServer(socketserver.BaseRequestHandler):
    asked = []

    def handle(self):
        message, server = self.request
        labels, at = [], 12
        while message[at]:
            labels.append(message[at + 1 : (at := at + 1 + message[at])].decode())
        self.asked.append(name := ".".join(labels))
        kind, is_known = int.from_bytes(message[at + 1 : at + 3]), name in KNOWN
        reply = message[:2] + struct.pack("!5H", 0x8180 if is_known else 0x8183, 1, is_known, 0, 0)
        reply += message[12 : at + 5]
        if is_known:
            reply += struct.pack("!HHHIH", 0xC00C, kind, 1, 1, len(ADDRESSES[kind]))
            reply += ADDRESSES[kind]
        server.sendto(reply, self.client_address)


def run_inside(project):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    settings = project.write("resolv.conf", "nameserver 127.0.0.53\nsearch corp.test\n")
    subprocess.run(["mount", "--bind", settings, "/etc/resolv.conf"], check=True)
    names = socketserver.UDPServer(("127.0.0.53", 53), NameServer)
    threading.Thread(target=names.serve_forever, daemon=True).start()
    with (
        listening(lambda post: (200, "", {}), host="127.0.0.9") as web,
        socket.create_server(("127.0.0.9", 5432)),
    ):
        tasks = {
            "wildcard": f"python api.shop.test {web.server_port}",
            "node": f"node api.shop.test {web.server_port}",
            "short": "python db 5432",
            "other-port": "python db 7",
            "unlisted": "python api.bank.test 443",
        }
        for name, message in tasks.items():
            project.write(f"evals/tasks/{name}.yaml", {"input": message, "graders": ["unchanged"]})
        project.write("agent.py", AGENT)
        project.write(
            "afterrun.yaml", {"agent": "agent:answer", "hosts": ["*.shop.test", "db:5432"]}
        )
        report = json.loads(project.start("run", "-k", 1, "--format", "json").communicate()[0])
    statuses = {
        task["task"]: "{status}: {reason}".format(**task["trials"][0]) for task in report["tasks"]
    }
    print(json.dumps([statuses, NameServer.asked, len(web.posts)]))


if __name__ == "__main__":
    run_inside(Workspace(Path(sys.argv[1])))
