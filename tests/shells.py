"""Real shell tools on a real folder, and seeded files and commands to try on them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from afterrun.collector.messages import decode_nested
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.files.tree import Listed, Tree

WORDS = "alpha beta gamma delta two TODO x1 a.b 10 9 foo_bar Beta".split()
FILES = ["a.txt", "b.txt", "notes.md", "src/one.py", "src/two.py", "src/deep/c.py", "docs/d.md"]
STREAMS = {"stdout": "{stdout}", "stderr": "{stderr}", "returncode": "{code}"}


def tree_with(files, root=None, unlisted=()):
    """Return a tree whose folders were all listed. A file whose text is None was not read."""
    tree = Tree(root)
    for path, text in files.items():
        tree.learn_kind(path, "file") if text is None else tree.learn_text(path, text)
    for key in {"", *(key for key, node in tree.seed.items() if node.kind == "folder")}:
        listed = Listed.NOTHING if key in unlisted else Listed.ALL
        tree.learn_names(key, dict.fromkeys(tree.entries(key), "present"), listed)
    return tree


def need_program(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name} on PATH")


def need_gnu_tools():
    found = shutil.which("bash") and subprocess.run(["sed", "--version"], capture_output=True)
    if not found or b"GNU" not in found.stdout:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs bash and GNU's tools")


def random_files(rng):
    def line():
        words = rng.choices(WORDS, k=rng.choice([0, 1, 2, 2, 3, 4]))
        return rng.choice(["", "", "", "  "]) + rng.choice("   :,").join(words)

    def text():
        lines = [rng.choice(WORDS[:4]), *(line() for _ in range(rng.randrange(12))), "end"]
        return "\n".join(lines) + "\n"

    files = {path: text() for path in FILES}
    return files | {"b.txt": files["b.txt"][: rng.choice([None, -1])], ".env": "beta=1\n"}


class Folder:
    """A real folder with a real bash."""

    def __init__(self, root, files):
        self.root = Path(root)
        shutil.rmtree(self.root, ignore_errors=True)
        for path, text in files.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_text(text)

    def run(self, command):
        """Return the standard output, the standard error and the status."""
        env = {"PATH": os.environ["PATH"], "LC_ALL": "C"}
        options = {"cwd": self.root, "env": env, "stdin": subprocess.DEVNULL, "text": True}
        done = subprocess.run(["bash", "-c", command], capture_output=True, timeout=20, **options)
        return done.stdout, done.stderr, done.returncode

    def files(self):
        found = (path for path in self.root.rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_text() for path in found}

    def recorded(self, wording, command):
        """Return a call as a trace would hold it."""
        result = WORDINGS[wording](*self.run(command))
        if isinstance(result, Exception):
            return ToolCall("bash", {"cmd": command}, error=str(result), answered=True)
        return ToolCall("bash", {"cmd": command}, decode_nested(result), answered=True)


def _labelled(out, err, code):
    parts = [f"STDOUT:\n{out}"] * bool(out) + [f"STDERR:\n{err}"] * bool(err)
    return "\n".join([*parts, f"Exit code: {code}"])


WORDINGS = {
    "joined": lambda out, err, code: out + err + (f"exit code {code}" if code else ""),
    "bare": lambda out, err, code: out + err,
    "object": lambda out, err, code: {"stdout": out, "stderr": err, "returncode": code},
    "flagged": lambda out, err, code: {"success": not code, "output": out + err, "rc": code},
    "nested": lambda out, err, code: {"output": out + err, "metadata": {"exit_code": code}},
    "wrapped": lambda out, err, code: {"result": f"{out}{err}\n[exit status {code}]"},
    "tags": lambda out, err, code: (
        f"<returncode>{code}</returncode>\n<output>\n{out}{err}</output>"
    ),
    "headed": lambda out, err, code: f"Exit code: {code}\nOutput:\n{out}{err}",
    "labelled": _labelled,
    "all labels": lambda out, err, code: (
        f"exit {code}\n--- stdout ---\n{out}\n--- stderr ---\n{err}"
    ),
    "trimmed": lambda out, err, code: (out + err).strip() or "(no output)",
    "either": lambda out, err, code: f"Error: {err}" if code else out,
    "raising": lambda out, err, code: OSError(f"Exit code {code}\n{err}{out}") if code else out,
    "sentence": lambda out, err, code: (
        f"{out + err or '<no output>'}\n"
        f"[Command {'failed' if code else 'succeeded'} with exit code {code}]"
    ),
}
"""Ways in which agents' shell tools word a result."""

_CHOICES = {
    "FILE": [*FILES, *FILES, "./a.txt", "nope.txt", "src/../b.txt"],
    "MANY": ["FILE", "FILE", "FILE FILE", "src/*.py", "*.txt", "*/*.md", "{a,b}.txt", "*.none"],
    "DIR": [".", "src", "src/", "docs", "src/deep", "./src", "nope"],
    "NEW": ["new.txt", "src/new.py", "docs/new.md", "nope/new.txt", "FILE"],
    "WORD": WORDS,
    "NUM": list("12345"),
    "BASIC": [
        *("WORD", "WORD", "'^WORD'", "'WORD$'", r"'WORD\|WORD'", "'a.*a'", "'[0-9]'", "'^$'"),
        *(r"'\<two\>'", r"'\(l\|m\)\+'", "'[[:upper:]]'", r"'m\{2\}'", r"'a\.b'", "'a+'", "'*a'"),
    ],
    "EXTENDED": ["'WORD|WORD'", "'(al|alp)h?'", "'^ +[a-z]+'", r"'\w+_\w+'", "'[0-9]{2}'", "'a?'"],
    "GREP": [
        *("", "-n", "-n", "-i", "-v", "-c", "-l", "-L", "-w", "-x", "-o", "-q", "-h", "-Hn"),
        *("-nA1", "-B NUM", "-n -C1", "-m1", "-F", "-on", "-s", "-vc", "-ow"),
    ],
    "ADDRESS": [
        *("", "", "NUM", "$", "NUM,NUM", "NUM,$", "/WORD/", "/WORD/,/WORD/", "/WORD/,+1"),
        *("NUM!", "0,/WORD/", "NUM,/WORD/", "/WORD/,NUM"),
    ],
    "EDIT": [
        *("s/WORD/WORD/", "s/WORD/WORD/g", "s/a/[&]/2", r"s/\(.\)\(a\)/\2\1/g", "s|^ *||", "d"),
        *("s/x*/-/g", "p", "s/beta/b/Ip", "=", "{p;d}", r"s/ /\n/", "s/$/;/", "s/[/:]/_/g"),
    ],
    "SED": [
        *("ADDRESSEDIT", "ADDRESSEDIT", "ADDRESSEDIT;ADDRESSEDIT", "NUMq", "ADDRESSa WORD"),
        *(r"ADDRESSi\    WORD", "ADDRESSc WORD", "ADDRESSa\\\n  one\\\ntwo", r"NUMa one\ntwo"),
    ],
    "FILTER": [
        *("sort", "sort -r", "sort -n", "sort -u", "sort -k2", "sort -t: -k2,2 -k1,1r", "sort -fu"),
        *(
            "sort -rn",
            "sort | uniq -c",
            "uniq",
            "uniq -d",
            "head -NUM",
            "head -n -NUM",
            "tail -n NUM",
        ),
        *("tail -n +NUM", "head -c NUM", "wc", "wc -l", "wc -w", "cut -d: -f1", "cut -d' ' -f2-"),
        *("cut -c2-4,7", "tr a-z A-Z", "tr -d ' '", "tr -s ' ' '\\n'", "nl", "nl -ba", "cat -n"),
        *(
            "tac",
            "cat -A",
            "sed '0,/a/s//A/'",
            "grep GREP BASIC",
            "sed 'SED'",
            "sed -n 'SED'",
            "awk '{print $2, NR}'",
            "xargs",
        ),
        *("awk -F: '/a/ {print $NF}'", "awk 'NR>=2 && NR<=4'", "xargs -n2 echo", "tee NEW"),
        *('while read -r a b; do echo "$b-$a"; done', "xargs -I{} echo [{}]"),
    ],
    "FIND": [
        *("", "-type f", "-type d", "-name '*.py'", "-maxdepth 1", "-type f -not -path '*/.*'"),
        *(r"\( -name '*.md' -o -iname 'A*' \)", "-name deep -prune -o -type f -print"),
        *("-name '*.py' -exec grep -l WORD {} +", r"-type f -exec wc -l {} \;", "-mindepth 2"),
    ],
    "READ": [
        *("cat MANY", "cat FILE", "cat FILE | FILTER", "cat FILE | FILTER | FILTER", "wc MANY"),
        *("wc -l MANY", "wc -l < FILE", "head -n NUM MANY", "tail -n NUM MANY", "nl -ba FILE"),
        *("sed -n 'NUM,NUMp' FILE", "sed 'SED' MANY", "sed -E 's/(a|al)(p?)/<\\2>/g' FILE", "pwd"),
        *("grep GREP BASIC MANY", "grep -E GREP EXTENDED MANY", "grep -r GREP BASIC DIR | sort"),
        *("grep -rn WORD DIR", "grep -rn --include='*.py' WORD . | sort", "sort MANY", "ls"),
        *(
            "grep -rl WORD --exclude-dir=deep . | sort",
            "ls DIR",
            "ls -a DIR",
            "ls -p DIR",
            "ls MANY",
        ),
        *("ls -R DIR", "ls DIR DIR FILE", "ls -d */", "ls -la DIR", "find DIR FIND | sort"),
        *("find DIR FIND", "diff -q FILE FILE", "diff FILE FILE", "echo MANY", "cmp -s FILE FILE"),
        *("test -f NEW", "[ -d DIR -a ! -e NEW ]", "[[ -s FILE && WORD == WORD ]]", "seq NUM"),
        *('echo "$(wc -l < FILE) lines"', "printf '%s=%3d\\n' WORD NUM WORD", "echo -e 'a\\tb'"),
        *('for f in MANY; do echo "${f%.*} ${f##*/} $(basename $f .py) ${f/o/0}"; done', "false"),
        *("x='a  b'; echo $x \"$x\" ${#x} $((NUM * (2 - 9) / 2))", "dirname FILE", "cat -n FILE"),
        *("echo `echo a`\\ b \\\n c # d", "cat <<< WORD", "nl -ba FILE | sed -n 'NUM,9p'"),
        *("cat FILE; echo ---; cat FILE", "cat FILE 2>/dev/null", "cat FILE 2>&1 | head -NUM"),
    ],
    "WRITE": [
        *("echo WORD > NEW", "echo WORD >> NEW", "READ > NEW", "sed -i 'SED' MANY", "touch NEW"),
        *("sed -i 's/WORD/WORD/g' MANY", "sed -i.bak -e 'SED' -e 'NUMd' FILE", "rm MANY", "rm DIR"),
        *("rm -f NEW", "rm -rf DIR", "mv FILE NEW", "mv MANY DIR", "mv DIR moved", "cp FILE NEW"),
        *("cp MANY DIR", "cp -r DIR copied", "cp -r src docs", "mkdir DIR", "mkdir -p x/y/z"),
        *("rmdir DIR", "cat > NEW <<'END'\n  $WORD \\n `x`\n\nEND\n:", "printf 'a\\nb' > NEW"),
        *('n=NUM; cat <<END >> NEW\n\n $n \\$n $(echo "(x)") "q"\nEND\n:', "> NEW"),
        *("find DIR -name '*.py' -delete", "grep -rl WORD DIR | xargs sed -i 's/WORD/WORD/'"),
        *('for f in src/*.py; do mv "$f" "${f%.py}.txt"; done', "{ READ; READ; } > NEW 2>&1"),
        *("find . -name '*.md' -exec sed -i '1d' {} +", "sed 'SED' FILE > tmp.x && mv tmp.x a.txt"),
    ],
    "FLAG": ["", "-n", "-i", "-S", "-c", "-l", "-w", "-o", "-v", "-F", "-q", "-H", "-m1", "-x"],
    "ONLY": ["", "-g '*.py'", "-g '!*.py'", "-tpy", "--hidden", "-g '!deep'", "-g '*'"],
    "RIPGREP": [
        *("rg FLAG EXTENDED MANY | sort", "rg FLAG ONLY WORD DIR | sort", "rg -nC1 WORD FILE"),
        *("rg FLAG WORD | sort", "rg --files ONLY DIR | sort", "cat FILE | rg FLAG WORD"),
    ],
    "ANY": ["READ", "READ", "WRITE"],
    "SCRIPT": [
        *(["READ"] * 6 + ["WRITE"] * 4),
        *("ANY && ANY", "ANY || ANY", "ANY; ANY; echo $?", "ANY && ANY || ANY", "cd DIR && ANY"),
        *("(cd src; ls); ANY", "if READ; then ANY; elif READ; then ANY; else ANY; fi", "! READ"),
        *("set -e\nANY\nANY\nANY", "set -o pipefail; READ | FILTER", "ANY\nANY"),
    ],
}


def random_command(rng, kind="SCRIPT"):
    """Return a command of a kind that coding agents run. READ and WRITE are narrower kinds."""
    names = "|".join(sorted(_CHOICES, key=len, reverse=True))
    return re.sub(names, lambda found: random_command(rng, found[0]), rng.choice(_CHOICES[kind]))
