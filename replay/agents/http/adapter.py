"""The adapter for an agent that is a web app."""

import shlex
import threading
import time
import uuid
from dataclasses import dataclass
from http import HTTPStatus

from afterrun.errors import AfterrunError
from afterrun.model.values import one_line
from afterrun.project.app_settings import MESSAGE_LISTS, AppRequest, AppSettings, path_of
from afterrun.project.yaml_files import YamlFile
from afterrun.replay.agents.blind_spots import doubt_unseen_provider, doubt_unseen_tools
from afterrun.replay.agents.diagnosis import (
    ProviderTrouble,
    check_no_tool_ran_outside,
    note_refusals,
    with_provider_trouble,
)
from afterrun.replay.agents.http import errors
from afterrun.replay.agents.http.app import App, Interrupted, NoReply, command_for, started_app
from afterrun.replay.agents.http.replies import Reply, SettingFault
from afterrun.replay.agents.http.requests import Values
from afterrun.replay.sandbox.process import Launcher
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending

_HEAD_START_SECONDS = 30
_LOG_SECONDS = 1
_EXIT_SECONDS = 3
# How long to wait for spans, by whether the app is known to send any.
_SPAN_SECONDS = {True: 5, None: 1, False: 0.2}
_CROWDED_SLACK = 5
_KEYS_BY_STATUS = {401: "headers", 403: "headers", 404: "url", 405: "url", 501: "url"}
_NOT_HEARD = (
    "the app asked its model, but without the user's message. Check that `agent.body` has {input} "
    "under the key that the app reads"
)
_ADVICE = {
    "headers": 'Send what it needs, as in `headers: {Authorization: "Bearer {env.API_TOKEN}"}`.',
    "url": "Check the path and the method.",
    "body": "Give the body the keys that the app reads.",
}


@dataclass(eq=False)
class _Failed(Exception):
    """A request brought no answer, and the settings are not known to be the cause."""

    ending: Ending
    trouble: ProviderTrouble | None = None
    is_unexplained: bool = False


class HttpAgent:
    """Starts the app once for each trial, and sends it one request for each of the user's turns.

    The first trial goes ahead alone until its first reply, which shows whether the settings fit
    the app. If they do not, the run stops. Once they are known to fit, such a fault is an error of
    its own trial.
    """

    def __init__(
        self, settings: AppSettings, launcher: Launcher, unwrapped: list[str], file: YamlFile
    ) -> None:
        start = settings.start
        self.name = start if isinstance(start, str) else shlex.join(start)
        self._settings, self._launcher, self._unwrapped = settings, launcher, unwrapped
        self._file = file
        self._first_trial = threading.Lock()
        self._has_been_tried = threading.Event()
        self._is_known_to_fit = False
        self._stopped_by: AfterrunError | None = None
        self._sends_spans: bool | None = None

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        try:
            command_for(self._settings.start, self._launcher.root, 0)
        except SettingFault as fault:
            raise self._error(fault) from None

    def run_trial(self, attempt: Attempt, url: str) -> Ending:
        started = time.monotonic()
        if not self._first_trial.acquire(blocking=False):
            self._has_been_tried.wait(_HEAD_START_SECONDS)
        talk = _Conversation(self._settings, attempt, self._launcher)
        try:
            if self._stopped_by:
                raise self._stopped_by
            return self._run(talk, attempt, url)
        except AfterrunError as problem:
            self._stopped_by = problem
            raise
        finally:
            self._has_been_tried.set()
            spent_ms = (time.monotonic() - started - talk.seconds) * 1000
            attempt.overhead_ms = spent_ms - sum(attempt.user_waits_ms)

    def cancel(self) -> None:
        self._launcher.cancelled.set()
        self._has_been_tried.set()

    def close(self) -> None:
        pass

    def _run(self, talk: "_Conversation", attempt: Attempt, url: str) -> Ending:
        trouble, fault, is_unexplained = None, None, False
        try:
            if self._launcher.cancelled.is_set():
                raise Interrupted
            with started_app(self._settings, self._launcher, url) as app:
                try:
                    ending = self._converse(app, talk, attempt)
                finally:
                    self._stop(app, talk, attempt)
        except _Failed as failed:
            ending, trouble, is_unexplained = failed.ending, failed.trouble, failed.is_unexplained
        except Interrupted:
            ending = Ending("timed out", f"no answer in {self._launcher.timeout:g} seconds")
        except SettingFault as found:
            ending, fault = Ending("broken", str(self._error(found))), found
        check_no_tool_ran_outside(attempt, self._unwrapped)
        if not fault:
            ending = with_provider_trouble(ending, attempt, trouble)
            doubt_unseen_provider(attempt, ending, self._launcher, is_unexplained)
            doubt_unseen_tools(attempt, ending, self._launcher, self.name, self._unwrapped)
            return ending
        # An app may answer an outage with any status, or with a reply of another shape.
        other = with_provider_trouble(Ending("crashed"), attempt, attempt.provider_trouble)
        if other.kind == "outage":
            return other
        if self._is_known_to_fit or (attempt.fault and talk.has_begun):
            return ending
        if attempt.fault:
            raise AfterrunError(f"the app did not start: {attempt.fault.text}")
        if attempt.doubt and not talk.has_begun:  # The sandbox refused it something.
            fault = SettingFault(fault.key, f"{fault} Before that, {attempt.doubt[1].rstrip('.')}.")
        raise self._error(fault)

    def _converse(self, app: App, talk: "_Conversation", attempt: Attempt) -> Ending:
        settings = self._settings
        variables = self._launcher.shared_variables()
        values = Values(attempt.agent_input(), str(uuid.uuid4()), app.port, variables)
        # Apps that start side by side slow each other down.
        slack = _CROWDED_SLACK if self._has_been_tried.is_set() else 1
        ready_url = settings.ready and values.url(settings.ready)
        app.wait_until_ready(ready_url, settings.start_timeout, slack)
        if attempt.task.spec.history and not settings.placeholders() & {*MESSAGE_LISTS}:
            attempt.note_handicap(
                None,
                "the app did not get the task's `history`. Put {history} or {messages} in "
                "`agent.body`, or promote the whole conversation by its session's id",
            )
        for request in settings.before:
            talk.send(app, request, values)
        while True:
            answer = talk.ask(app, values)
            if attempt.model_got_input is False:
                attempt.note_handicap(None, _NOT_HEARD)
            self._is_known_to_fit = True
            self._has_been_tried.set()
            values.job |= attempt.next_turn(answer)
            if values.job["input"] is None:
                return Ending("answered", answer)

    def _stop(self, app: App, talk: "_Conversation", attempt: Attempt) -> None:
        """Give the app time to send its spans, and then ask it to exit.

        Many apps send nothing as they exit. Under uvicorn, SIGTERM skips Python's exit handlers.
        """
        if talk.has_begun and not self._launcher.cancelled.is_set():
            deadline = time.monotonic() + _SPAN_SECONDS[self._sends_spans]
            while not _has_whole_trace(attempt, talk.asked_at_ns) and time.monotonic() < deadline:
                if attempt.telemetry.spans and not self._sends_spans:
                    self._sends_spans = True
                    deadline = time.monotonic() + _SPAN_SECONDS[True]
                if not talk.has_reply or app.process.wait(0.02) is not None:
                    break
            if talk.has_reply:
                self._sends_spans = self._sends_spans or bool(attempt.telemetry.spans)
            app.process.terminate()
            app.process.wait(_EXIT_SECONDS)
        note_refusals(app.process.result(), attempt)

    def _error(self, fault: SettingFault) -> AfterrunError:
        return self._file.error(["agent", *filter(None, [fault.key])], str(fault))


def _has_whole_trace(attempt: Attempt, since_ns: int) -> bool:
    """Return whether spans of the last turn have arrived, each with its parent."""
    spans = list(attempt.telemetry.spans)
    ids = {span.span_id for span in spans}
    latest = [span for span in spans if span.end_ns >= since_ns]
    return bool(latest) and all(not s.parent_span_id or s.parent_span_id in ids for s in latest)


class _Conversation:
    """The requests of one trial, which share its time limit."""

    def __init__(self, settings: AppSettings, attempt: Attempt, launcher: Launcher) -> None:
        self.seconds = 0.0
        """How long the app has taken over its replies."""
        self.asked_at_ns = 0
        self.has_reply = False
        """Whether the latest request got a reply."""
        self._settings, self._attempt, self._timeout = settings, attempt, launcher.timeout
        self._log_before = errors.Log("", "")

    @property
    def has_begun(self) -> bool:
        return bool(self.asked_at_ns)

    def ask(self, app: App, values: Values) -> str:
        """Send the user's message, and return the answer."""
        reply = self.send(app, self._settings, values)
        if (error := reply.error) and not reply.has_recovered(self._settings.answer):
            raise self._failure(
                app, reply, "the app's reply reports an error", one_line(error, 400)
            )
        if reply.status == HTTPStatus.ACCEPTED and not self._attempt.model_got_input:
            self._attempt.note_handicap(
                None,
                "the app answered 202 Accepted, so it may not have done its work yet. Point "
                "`agent.url` at a route that waits for the answer",
            )
        if logged := errors.survived_trouble(app.log().since(self._log_before)):
            reason = f"the app logged an error of its model's provider: {logged}"
            if self._attempt.gateway:  # It sees whether a retry made up for the error.
                self._attempt.cast_doubt(reason)
            else:
                self._attempt.note_handicap(next(reversed(self._attempt.calls), None), reason)
        return reply.answer(self._settings.answer)

    def send(self, app: App, request: AppRequest, values: Values) -> Reply:
        """Send a request, and return its reply if the app accepted it."""
        arguments = values.request(request, self._settings.headers)
        self._log_before, self.asked_at_ns, self.has_reply = app.log(), time.time_ns(), False
        started = time.monotonic()
        try:
            try:
                reply = app.send(arguments, started + self._timeout - self.seconds)
            finally:
                self.seconds += time.monotonic() - started
        except NoReply as broken:
            status = app.process.wait(0.2)
            self.has_reply = status is None
            ended = f"the app ended with status {status}"
            problem = ended if status is not None else f"the app broke off its reply ({broken})"
            raise self._failure(app, broken.partial, problem) from None
        self.has_reply = True
        if reply.status < 300:
            values.replies.append(reply)
            return reply
        status_line = errors.status_of(reply)
        failed = self._failure(app, reply, f"the app answered {status_line}", reply.summary)
        key = _KEYS_BY_STATUS.get(reply.status, "body")
        if failed.trouble:
            raise failed
        if reply.status >= 500 and key == "body":
            log = app.log().since(self._log_before)
            if self._attempt.calls or not (missing := errors.missing_key(log, request.body)):
                raise failed
            raise SettingFault("body", f"the app looked for the key {missing} in it. Add that.")
        path = path_of(request.url) or "/"
        left_out = f" {', '.join(values.left_out)} had no value." if values.left_out else ""
        raise SettingFault(
            key if request is self._settings else "before",
            f"the app answered {arguments['method']} {path} with {status_line}: "
            f"{reply.summary.rstrip('.')}.{left_out} {_ADVICE[key]}",
        )

    def _failure(self, app: App, reply: Reply | None, problem: str, detail: str = "") -> _Failed:
        """Return the failure of the latest request. A cause in the log replaces `detail`."""
        # A server logs an exception after it has sent the reply.
        is_refusal = reply is not None and 400 <= reply.status < 500
        deadline = time.monotonic() + (0 if is_refusal else _LOG_SECONDS)
        while not (log := app.log().since(self._log_before)).last_error:
            if time.monotonic() > deadline or app.process.wait(0.05) is not None:
                break
        text = ": ".join(filter(None, [problem, log.cause if log.last_error else detail]))
        trouble = errors.provider_trouble(reply, log, self._attempt)
        is_unexplained = not (log.last_error or errors.Log("", detail).last_error)
        return _Failed(Ending("crashed", text), trouble, is_unexplained)
