"""A shell tool on the partly known file tree. docs/reference/shell.md says what it implements."""

from afterrun.replay.simulators.files.shell.learning import propose_shell, root_shown
from afterrun.replay.simulators.files.shell.settings import ShellSettings
from afterrun.replay.simulators.files.shell.tool import Shell

__all__ = ["Shell", "ShellSettings", "propose_shell", "root_shown"]
