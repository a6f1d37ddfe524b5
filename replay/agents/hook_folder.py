"""Has every Python that a trial starts load `python_hook.py`."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path


def python_path_with_hook(cleanup: ExitStack, others: str | None) -> str:
    """Write the hook into a folder that lasts until `cleanup` ends, and return a PYTHONPATH."""
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="afterrun-hook-")))
    for name in ("sitecustomize.py", "afterrun_hook.py"):
        shutil.copyfile(Path(__file__).with_name("python_hook.py"), folder / name)
    # `opentelemetry-instrument` hides every other sitecustomize, but runs this entry point.
    (package := folder / "afterrun_hook-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: afterrun-hook\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[opentelemetry_pre_instrument]\nafterrun = afterrun_hook:install\n"
    )
    return os.pathsep.join(filter(None, [str(folder), others]))
