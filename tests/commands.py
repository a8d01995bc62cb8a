"""Helpers that run each CLI command in a separate process, usually from a fork server that preloads the imports."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(
    ["pytest", "milvus_phh.cli", "milvus_phh.index", "milvus_phh.hashers.phh", "rich.table"]
)


def build_command(*arguments):
    return [sys.executable, "-m", "milvus_phh", *map(str, arguments)]


def run_command(*arguments, status=0, **environment):
    """Run `milvus-phh`, assert that it exits with `status` and no traceback, and return the CompletedProcess."""
    if all(name.startswith("MILVUS_PHH_") for name in environment):
        result = _run_in_fork([*map(str, arguments)], os.environ | environment)
    else:  # Other variables may be read at interpreter startup, which a fork skips.
        result = subprocess.run(
            build_command(*arguments), capture_output=True, text=True, env=os.environ | environment, check=False
        )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def _run_in_fork(arguments, environment):
    with tempfile.TemporaryDirectory() as directory:
        output_paths = Path(directory, "out"), Path(directory, "err")
        process = FORK_CONTEXT.Process(target=_run_main, args=(arguments, environment, output_paths))
        process.start()
        process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in output_paths))


def _run_main(arguments, environment, output_paths):
    from milvus_phh.cli import main

    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["milvus-phh", *arguments]
    try:
        main()
    finally:
        atexit._run_exitfuncs()
