"""Starts the agent in a fresh process, with its own folder and few environment variables."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from afterrun.model.spans import TRIAL_MARK
from afterrun.model.values import Json, parse_json
from afterrun.wrapping import TRIAL_URL

_FLUSH_SECONDS = 5
_ALWAYS_PASSED = [
    *("PATH", "HOME", "LANG", "LC_*", "TZ", "SYSTEMROOT", "VIRTUAL_ENV", "PYTHON*"),
    *("LD_LIBRARY_PATH", "SSL_CERT_*", "*_CA_BUNDLE", "HTTP*_PROXY", "http*_proxy"),
    *("OTEL_SERVICE_NAME", "OTEL_SEMCONV_*", "OTEL_INSTRUMENTATION_*", "OTEL_*_LIMIT"),
    *("OPENAI_*", "AZURE_OPENAI_*", "ANTHROPIC_*", "GEMINI_*", "GOOGLE_API_KEY", "MISTRAL_*"),
    *("GROQ_*", "COHERE_*", "CO_API_KEY", "DEEPSEEK_*", "OPENROUTER_*", "XAI_*", "OLLAMA_*"),
]


@dataclass(frozen=True)
class Launcher:
    root: Path
    agent: str
    variables: list[str]
    timeout: float
    cancelled: threading.Event = field(default_factory=threading.Event)

    def launch(self, trial_url: str, task: dict[str, Json] | None = None) -> dict[str, Json]:
        """The process's report. With no task, it only imports the agent and describes it."""
        with tempfile.TemporaryDirectory(prefix="afterrun-", ignore_cleanup_errors=True) as scratch:
            work, job, log, report = (Path(scratch, n) for n in ("work", "job", "log", "report"))
            work.mkdir()
            order = {"root": str(self.root), "agent": self.agent, "report": str(report)}
            job.write_text(json.dumps(order | ({"task": task} if task else {})))
            with job.open("rb") as stdin, log.open("wb") as output:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "afterrun.replay.agent_process"],
                    stdin=stdin,
                    stdout=output,
                    stderr=output,
                    cwd=work,
                    env=self._environment(trial_url, work),
                    start_new_session=True,
                )
            try:
                self._wait(process, report)
                exited = process.poll() is not None
            finally:
                _end_group(process)
            if report.exists():
                return dict(parse_json(report.read_text()))
            if not exited:
                return {"kind": "timed out", "text": f"no answer in {self.timeout:g} seconds"}
            text = f"its process ended with status {process.returncode}. {_last_line(log)}"
            return {"kind": "crashed", "text": text.strip()}

    def _wait(self, process: subprocess.Popen[bytes], report: Path) -> None:
        deadline, reported = time.monotonic() + self.timeout, False
        while process.poll() is None and time.monotonic() < deadline:
            if self.cancelled.wait(0.02):
                return
            if not reported and report.exists():
                deadline, reported = time.monotonic() + _FLUSH_SECONDS, True

    def _environment(self, trial_url: str, work: Path) -> dict[str, str]:
        patterns = _ALWAYS_PASSED + self.variables
        passed = {
            name: value
            for name, value in os.environ.items()
            if any(fnmatchcase(name, pattern) for pattern in patterns)
        }
        if paths := passed.get("PYTHONPATH"):  # the trial runs in another folder
            passed["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
        unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
        return passed | {
            TRIAL_URL: trial_url,
            "OTEL_EXPORTER_OTLP_ENDPOINT": trial_url,
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{trial_url}/v1/traces",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_RESOURCE_ATTRIBUTES": f"{TRIAL_MARK}=true",
            **dict.fromkeys(("no_proxy", "NO_PROXY"), f"127.0.0.1,{unproxied}"),
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(work)),
        }


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """Whatever the agent started goes with it."""
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _last_line(log: Path) -> str:
    with log.open("rb") as output:
        output.seek(max(0, log.stat().st_size - 300))
        return output.read().decode(errors="replace").strip().rpartition("\n")[2]
