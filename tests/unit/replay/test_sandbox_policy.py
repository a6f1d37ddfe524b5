"""What the sandbox is told to enforce, and its parsers."""

import io
import json
import os
import socket
import struct

import pytest
from dotenv import dotenv_values
from hypothesis import given
from hypothesis import strategies as st

from afterrun.errors import AfterrunError
from afterrun.project.settings import Project
from afterrun.replay.sandbox import seatbelt
from afterrun.replay.sandbox.hosts import Host
from afterrun.replay.sandbox.policy import Policy
from afterrun.replay.sandbox.proxy import answer_question

LABELS = st.lists(st.from_regex(r"[a-z][a-z0-9]{0,20}", fullmatch=True), min_size=1, max_size=5)


def policy_of(project, settings="{}"):
    project.write("afterrun.yaml", settings)
    return Policy(found := Project(project.root), found.config())


def question(labels, kind):
    name = b"".join(bytes([len(label)]) + label.encode() for label in labels)
    return struct.pack("!6H", 77, 0x100, 1, 0, 0, 0) + name + struct.pack("!BHH", 0, kind, 1)


@given(LABELS, st.lists(st.ip_addresses(), max_size=8), st.sampled_from([(1, 4), (28, 6)]))
def test_a_dns_reply_repeats_the_question_and_has_the_addresses_of_its_kind(labels, found, kind):
    asked = question(labels, kind[0])
    reply = answer_question(asked, {".".join(labels): list(map(str, found))}.__getitem__, None)
    wanted = [one.packed for one in found if one.version == kind[1]]
    assert struct.unpack("!4H", reply[:8]) == (77, 0x8180, 1, len(wanted))
    assert reply[12 : len(asked)] == asked[12:] and len(reply) <= 512
    records = io.BytesIO(reply[len(asked) :])
    assert [records.read(int.from_bytes(records.read(12)[10:])) for _ in wanted] == wanted


@given(st.binary(max_size=80))
def test_any_bytes_get_a_dns_reply_that_says_no(message):
    def look_up(name, *_):
        raise socket.gaierror(socket.EAI_NONAME, name)

    assert answer_question(b"id" + message, look_up, look_up)[6:8] == b"\0\0"


@pytest.mark.parametrize(
    ("entry", "covered", "others"),
    [
        ("Docs.Example.com.", "docs.example.com:25", ["docs.example.com.evil.test:443"]),
        ("https://a.test/v1", "a.test:443", ["a.test:80"]),
        ("*.a.test", "b.c.a.test:1", ["a.test:1", "/tmp/b.a.test"]),
        ("127.0.0.1:80", "[::ffff:127.0.0.1]:80", ["127.0.0.2:80", "localhost:81"]),
        ("*", "a.test:1", ["/run/docker.sock", "@name"]),
    ],
)
def test_an_entry_under_hosts_covers_what_it_names_and_no_more(entry, covered, others):
    assert Host.parse(entry).covers(Host.parse(covered))
    assert not any(Host.parse(entry).covers(Host.parse(other)) for other in others)


@pytest.mark.parametrize("value", ["a b", "it's", 'a"b#c', "two\nlines", "back\\slash", "", "é=1"])
def test_the_stand_in_for_a_dotenv_file_keeps_a_listed_value(project, value):
    project.write(".env", f"KEPT={json.dumps(value, ensure_ascii=False)}\nSECRET=x\nURL=real\n")
    [text] = policy_of(project, "env: [KEPT]").stand_ins({"URL": "own"}).values()
    assert dotenv_values(stream=io.StringIO(text)) == {"KEPT": value, "URL": "own"}


def test_the_runners_own_variable_wins_over_the_dotenv_file(project, monkeypatch):
    project.write(".env", "\ufeffOPENAI_API_KEY=file\r\nOPENAI_ORG_ID=file\r\nPATH=/nowhere\r\n")
    monkeypatch.setenv("OPENAI_ORG_ID", "shell")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    variables = policy_of(project).variables
    assert (variables["OPENAI_API_KEY"], variables["OPENAI_ORG_ID"]) == ("file", "shell")
    assert variables["PATH"] != "/nowhere"


def test_naming_a_file_opens_only_that_file_of_a_hidden_folder(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.root / "home"))
    config, key = project.write("home/.aws/config", ""), project.write("home/.aws/credentials", "")
    project.write(".env/pyvenv.cfg", "")
    hidden = policy_of(project, "sandbox: {read: [~/.aws/config, .]}").hidden
    assert str(key) in hidden and str(project.root / ".afterrun") in hidden
    assert not {str(config), str(config.parent), str(project.root / ".env")} & set(hidden)


@pytest.mark.parametrize(
    ("source", "settings", "is_opened"),
    [
        ("boto3.client('s3')", "{}", False),
        ("boto3.client('bedrock-runtime')", "{}", True),
        ("boto3.client(service)", "env: [AWS_PROFILE]", True),
    ],
)
def test_an_aws_profile_is_opened_only_for_an_agent_that_needs_it(
    project, monkeypatch, source, settings, is_opened
):
    for name in [name for name in os.environ if "AWS" in name or "BEDROCK" in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(project.root / "home"))
    monkeypatch.setenv("AWS_PROFILE", "production")
    key = project.write("home/.aws/credentials", "")
    project.write("agent.py", source)
    policy = policy_of(project, settings)
    assert ("AWS_PROFILE" in policy.variables) == is_opened
    assert {str(key), str(key.parent)}.isdisjoint(policy.hidden) == is_opened


def test_a_lakes_keys_stay_with_the_runner(project, monkeypatch):
    for name in [name for name in os.environ if "AWS" in name or "BEDROCK" in name]:
        monkeypatch.delenv(name)
    project.write(".env", "AWS_ACCESS_KEY_ID=a\nAWS_SECRET_ACCESS_KEY=b")
    assert "AWS_SECRET_ACCESS_KEY" in policy_of(project).variables
    assert "AWS_SECRET_ACCESS_KEY" not in policy_of(project, "lake: s3://shop/traces").variables


@pytest.mark.parametrize(
    ("error", "is_explained"),
    [
        ("KeyError: 'DEBUG'", True),
        ("Error: Missing environment variable DEBUG", True),
        ("1 validation error for Settings\ndebug\n  Field required [type=missing]", True),
        ("DEBUG starting\nKeyError: 'order_id'", False),
    ],
)
def test_only_an_error_about_a_withheld_variable_is_put_down_to_it(project, error, is_explained):
    project.write(".env", "DEBUG=1")
    assert bool(policy_of(project).explain(error)) == is_explained


@pytest.mark.parametrize(
    ("text", "is_on"), [("off", False), ("Off", False), ("false", False), ("on", True), ("", True)]
)
def test_the_switch_is_read_as_people_spell_it(project, text, is_on):
    assert bool(policy_of(project, f"sandbox: {text}").settings) == is_on


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("none", "write `on`, `off`"),
        ("{memory: 1}", "memory_mb"),
        ("{drop: ['a b']}", "not a host"),
    ],
)
def test_a_wrong_setting_is_named(project, text, problem):
    with pytest.raises(AfterrunError, match=problem):
        policy_of(project, f"sandbox: {text}")


def test_a_path_stays_text_in_seatbelts_profile():
    restrictions = {"hidden": ['/a") (allow default'], "hosts": [("localhost", 7), ("a.test", 1)]}
    _, _, profile, program = seatbelt.confined(["agent"], restrictions, "/t", ["/t/1"], 9)
    assert program == "agent" and '(subpath "/a\\") (allow default")' in profile
    assert profile.count("(remote ip") == 2 and "a.test" not in profile
