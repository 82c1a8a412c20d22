"""Timing helpers, and worker processes for libraries that cannot share one."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

CPU_COUNT = len(os.sched_getaffinity(0))

Key = TypeVar("Key")
Result = TypeVar("Result")


def time_call(function: Callable[[], Result]) -> tuple[float, Result]:
    """Returns the wall-clock seconds of one call, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def time_interleaved(functions: Mapping[Key, Callable[[], Any]], round_count: int) -> dict[Key, float]:
    """Returns each function's median seconds. Calls are interleaved, so that machine load affects all equally."""
    rounds = [{key: time_call(function)[0] for key, function in functions.items()} for _ in range(round_count)]
    return {key: statistics.median(seconds[key] for seconds in rounds) for key in functions}


def find_fastest(functions: Mapping[Key, Callable[[], Any]], round_count: int = 3) -> Key:
    seconds = time_interleaved(functions, round_count)
    return min(seconds, key=seconds.__getitem__)


def make_translation_workload(
    translate: Callable[[list[str]], list[str]], sentences: list[str], batch_size: int
) -> Callable[[], list[str]]:
    """Returns a function that translates `sentences`. With `batch_size=1` it makes one call per sentence."""
    if batch_size == 1:
        return lambda: [translate([sentence])[0] for sentence in sentences]
    return lambda: translate(sentences)


def read_peak_memory_mib(process_id: int) -> float:
    """Returns the peak resident set size of a process. Linux only."""
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def print_row(cells: Sequence[Any]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(header: Sequence[str]) -> None:
    print_row(header)
    print_row(["---"] * len(header))


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Prints a Markdown table."""
    print_header(header)
    for row in rows:
        print_row(row)
    print(flush=True)


class WorkerProcess:
    """A subprocess whose script calls `serve_requests`. Calling the instance sends one request.

    Args:
        script_name: A file in this directory.
        *arguments: The script's command-line arguments.
        intra_op_threads: TensorFlow's threads per op. Independent ops run in parallel on the remaining cores.
    """

    def __init__(self, script_name: str, *arguments: Any, intra_op_threads: int | None = None) -> None:
        command = [sys.executable, str(Path(__file__).with_name(script_name)), *map(str, arguments)]
        environment = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "1", **os.environ}
        # Otherwise malloc maps and unmaps each large tensor, which accounts for much of PyTorch's time.
        environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}
        if intra_op_threads:
            environment |= {"TF_NUM_INTRAOP_THREADS": str(intra_op_threads), "TF_NUM_INTEROP_THREADS": str(CPU_COUNT)}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        self._read_response()  # waits until the worker is ready

    def __call__(self, *request: Any) -> Any:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self._read_response()

    def close(self) -> None:
        self.process.communicate()

    def _read_response(self) -> Any:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"The worker process {self.process.args!r} exited without a response.")
        return json.loads(line)


def serve_requests(handler: Callable[..., Any]) -> None:
    """Calls `handler` with each JSON argument list on standard input, and prints each result as JSON."""
    print("null", flush=True)
    for request in sys.stdin:
        print(json.dumps(handler(*json.loads(request))), flush=True)
