"""With this folder on PYTHONPATH, Afterrun's own modules see what Python offers on Windows.

Libraries still see the real system, since their Windows code needs Windows.
"""

import builtins
import re
import subprocess
import sys
import warnings

NO_MODULE = {"fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", "syslog", "readline"}
NO_NAME = {
    "os": r"fork.*|killpg|[gs]et(e?[ug]id|sid|pgid|pgrp|priority)|wait(id|3|4)?|W[A-Z]+|P_ALL|nice"
    r"|sched_.*|register_at_fork|mkfifo|f?chown|fchmod|uname|sysconf|statvfs|getloadavg|pipe2"
    r"|p(read|write)|pidfd_open|memfd_create|unshare|O_(NOFOLLOW|DIRECTORY|NONBLOCK|CLOEXEC|PATH)",
    "signal": r"SIG(?!(INT|TERM|ABRT|FPE|ILL|SEGV|_DFL|_IGN)$).*|alarm|pause|setitimer|pthread_.*",
    "socket": r"AF_UNIX|send_fds|recv_fds|SCM_RIGHTS|SO_REUSEPORT|SO_PEERCRED",
    "select": r"e?poll|E?POLL.*",
    "time": r"tzset|clock_gettime.*",
    "sys": r"abiflags",
    "subprocess": "",
}


class Popen(subprocess.Popen):
    def __init__(self, *args, pass_fds=(), preexec_fn=None, start_new_session=False, **options):
        if pass_fds or preexec_fn:
            raise ValueError("pass_fds and preexec_fn are not supported on Windows")
        super().__init__(*args, **options)


CHANGED = {
    "sys": {"platform": "win32"},
    "subprocess": {"Popen": Popen, "CREATE_NEW_PROCESS_GROUP": 0, "CREATE_NO_WINDOW": 0},
}


class Reduced:
    def __init__(self, module):
        vars(self)["_module"] = module

    def __getattr__(self, name):
        module = self._module.__name__
        if re.fullmatch(NO_NAME[module], name):
            raise AttributeError(f"module '{module}' has no attribute '{name}'")
        if name in CHANGED.get(module, {}):
            return CHANGED[module][name]
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


def import_as_on_windows(name, scope=None, *args, _real=builtins.__import__, **options):
    spec = (scope or options.get("globals") or {}).get("__spec__")
    is_ours = spec is not None and spec.name.startswith("afterrun")
    if is_ours and name in NO_MODULE:
        raise ModuleNotFoundError(f"No module named '{name}'", name=name)
    module = _real(name, options.pop("globals", scope), *args, **options)
    return Reduced(module) if is_ours and name in NO_NAME else module


builtins.__import__ = import_as_on_windows
if sys.flags.warn_default_encoding:
    warnings.filterwarnings("ignore", category=EncodingWarning)
    warnings.filterwarnings("error", category=EncodingWarning, module="afterrun")
