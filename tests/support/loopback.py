"""Running a test module's function in other processes, alone or as a two-worker cluster on the loopback interface."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

_TIMEOUT_SECONDS = 900


def start_process(function, *arguments, **environment):
    """Starts a process that calls `function` with `arguments` as strings, and returns its `Popen`."""
    module_path = function.__code__.co_filename
    code = f"import runpy, sys; runpy.run_path({module_path!r})[{function.__name__!r}](*sys.argv[1:])"
    python_path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path)])
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": python_path, **environment})


def run_two_workers(function, *arguments):
    """Calls `function(worker_index, *arguments)` in each of two workers, and returns their exit codes."""
    with socket.socket() as first_socket, socket.socket() as second_socket:
        addresses = []
        for worker_socket in (first_socket, second_socket):
            worker_socket.bind(("127.0.0.1", 0))
            addresses.append(f"127.0.0.1:{worker_socket.getsockname()[1]}")
    with contextlib.ExitStack() as cleanup:
        processes = []
        for worker_index in range(2):
            config = json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": worker_index}})
            process = start_process(function, worker_index, *arguments, TF_CONFIG=config, no_proxy="127.0.0.1")
            cleanup.callback(process.kill)
            processes.append(process)
        return [process.wait(timeout=_TIMEOUT_SECONDS) for process in processes]
