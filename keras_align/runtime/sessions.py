"""Inference sessions for ONNX and LiteRT files."""

import abc
import collections
import contextlib
import contextvars
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .errors import UserError
from .manifest import Manifest, TensorInfo, get_manifest_path, require_complete_export
from .static_shape import run_padded
from .tokenizer import Tokenizer
from .types import Arrays

_MIN_LARGE_MODEL_BYTES = 16_000_000
_CPU_PROVIDER = "CPUExecutionProvider"

_is_single_threaded = contextvars.ContextVar("is_single_threaded", default=False)


def is_large_model(path: Path) -> bool:
    """Returns whether a model's operators take long enough to gain from several threads within one call."""
    return path.stat().st_size >= _MIN_LARGE_MODEL_BYTES


@contextlib.contextmanager
def single_thread_scope(enabled: bool = True) -> Iterator[None]:
    """Limits this thread's session calls to one thread each, for a caller that runs one call per core."""
    token = _is_single_threaded.set(enabled)
    try:
        yield
    finally:
        _is_single_threaded.reset(token)


class Session(abc.ABC):
    """A loaded model file. Several threads may call it concurrently.

    Args:
        path: The model file.
        thread_count: The number of threads that one call may use.
    """

    def __init__(self, path: str | os.PathLike[str], thread_count: int = 1) -> None:
        self.path = Path(path)
        self.thread_count = thread_count

    @abc.abstractmethod
    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """Runs the model on a batch of named inputs, and returns its named outputs."""

    def cancel(self) -> None:  # noqa: B027
        """Makes the calls that are running in other threads raise an exception, if the runtime supports that."""

    def _get_call_thread_count(self) -> int:
        return 1 if _is_single_threaded.get() else self.thread_count


class OnnxSession(Session):
    """Runs an ONNX file in ONNX Runtime.

    Args:
        path: The model file.
        thread_count: The number of threads that one call may use.
        provider: The execution provider, such as "CUDAExecutionProvider". Operators that it lacks run on the CPU.
    """

    def __init__(self, path: str | os.PathLike[str], thread_count: int = 1, provider: str = _CPU_PROVIDER) -> None:
        import onnxruntime

        super().__init__(path, thread_count)
        if provider not in onnxruntime.get_available_providers():
            raise UserError(
                f"`provider` must be one that this ONNX Runtime has: {', '.join(onnxruntime.get_available_providers())}"
                f". Received: {provider=}"
            )
        self.provider = provider
        self._initial_stat = self.path.stat()
        # On a small model, threads that share a session contend for its allocator, so each takes one from a pool.
        self._is_pooled = provider == _CPU_PROVIDER and not is_large_model(self.path)
        self._model = self.path.read_bytes() if self._is_pooled else os.fspath(path)
        try:
            session = self._create_session(thread_count)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class
            raise _create_load_error(f"ONNX Runtime {onnxruntime.__version__}", self.path, error) from error
        if provider not in session.get_providers():  # ONNX Runtime falls back to the CPU without an error
            raise UserError(f"ONNX Runtime could not start {provider}. Check its driver and libraries.")
        self._sessions = collections.defaultdict(list, {thread_count: [session]})  # by thread count
        self._creation_lock = threading.Lock()
        self._output_names = [output.name for output in session.get_outputs()]
        self._run_options = onnxruntime.RunOptions()

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        thread_count = self._get_call_thread_count() if self.provider == _CPU_PROVIDER else self.thread_count
        session = self._take_idle_session(thread_count) if self._is_pooled else self._get_shared_session(thread_count)
        try:
            outputs = session.run(self._output_names, dict(inputs), self._run_options)
        finally:
            if self._is_pooled:
                self._sessions[thread_count].append(session)
        return dict(zip(self._output_names, outputs, strict=True))

    def cancel(self) -> None:
        active_options = self._run_options
        self._run_options = type(active_options)()
        active_options.terminate = True

    def _create_session(self, thread_count: int) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.add_session_config_entry("session.force_spinning_stop", "1")  # leaves the cores free between calls
        options.log_severity_level = 4  # failures are reported as exceptions
        return onnxruntime.InferenceSession(self._model, options, list(dict.fromkeys([self.provider, _CPU_PROVIDER])))

    def _take_idle_session(self, thread_count: int) -> Any:
        try:
            return self._sessions[thread_count].pop()
        except IndexError:
            return self._create_session(thread_count)

    def _get_shared_session(self, thread_count: int) -> Any:
        with self._creation_lock:
            if not self._sessions[thread_count]:
                # If a later export has replaced the file, the session that is already open serves every call.
                session = self._create_session(thread_count) if self._is_file_unchanged() else None
                is_valid = session is not None and self._is_file_unchanged()
                self._sessions[thread_count].append(session if is_valid else self._sessions[self.thread_count][0])
            return self._sessions[thread_count][0]

    def _is_file_unchanged(self) -> bool:
        try:
            stat = self.path.stat()
        except OSError:
            return False
        return os.path.samestat(stat, self._initial_stat) and stat.st_mtime_ns == self._initial_stat.st_mtime_ns


class LiteRTSession(Session):
    """Runs a LiteRT file with XNNPACK, and the built-in kernels for the rest. The arguments are those of `Session`."""

    def __init__(self, path: str | os.PathLike[str], thread_count: int = 1) -> None:
        import ai_edge_litert

        super().__init__(path, thread_count)
        self._model = self.path.read_bytes()
        self._thread_state = threading.local()  # an interpreter is not thread-safe
        try:
            self._get_signature_runner()
        except (ValueError, RuntimeError) as error:
            raise _create_load_error(f"LiteRT {ai_edge_litert.__version__}", self.path, error) from error

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return dict(self._get_signature_runner()(**inputs))

    def _get_signature_runner(self) -> Any:
        from ai_edge_litert.interpreter import Interpreter

        runners = vars(self._thread_state).setdefault("signature_runners", {})  # by thread count
        thread_count = self._get_call_thread_count()
        if thread_count not in runners:
            interpreter = Interpreter(model_content=self._model, num_threads=thread_count)
            runners[thread_count] = interpreter.get_signature_runner("serving_default")
        return runners[thread_count]


class PaddingSession(Session):
    """Runs a static-shape search on any number of rows, and on rows that are shorter than its shape.

    Args:
        session: The session of the export.
        input_infos: The export's inputs.
        padding_value: The padding id for token ids, and otherwise 0.
    """

    def __init__(self, session: Session, input_infos: Mapping[str, TensorInfo], padding_value: int) -> None:
        super().__init__(session.path, session.thread_count)
        self._session = session
        self._input_infos = input_infos
        self._padding_value = padding_value

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return run_padded(self._session, self._input_infos, self._padding_value, inputs)

    def cancel(self) -> None:
        self._session.cancel()


_SESSION_CLASSES: dict[str, type[Session]] = {".onnx": OnnxSession, ".tflite": LiteRTSession}


class LoadedExport(NamedTuple):
    """An ONNX or LiteRT export whose files are verified to belong together."""

    session: Session
    tokenizer: Tokenizer
    manifest: Manifest


def load_export(path: str | os.PathLike[str], thread_count: int = 1, provider: str | None = None) -> LoadedExport:
    """Loads the export of a translator or a captioner.

    Args:
        path: `model.onnx` or `model.tflite`, beside its manifest and its tokenizer.
        thread_count: The number of threads that one call of the session may use.
        provider: For an ONNX file, the execution provider; by default the CPU's.

    Returns:
        The session, the tokenizer and the manifest.
    """
    path = Path(path)
    require_complete_export(path.parent)
    if path.suffix not in _SESSION_CLASSES or not path.is_file():
        raise UserError(f"{path} is not an existing .onnx or .tflite file.")
    require_provider_applies(path, provider)
    initial_stat = path.stat()
    manifest = Manifest.read(get_manifest_path(path))
    manifest.verify_model_file(path)
    tokenizer = manifest.load_tokenizer(path.parent)
    if provider is None:
        session = _SESSION_CLASSES[path.suffix](path, thread_count)
    else:
        session = OnnxSession(path, thread_count, provider)
    if not os.path.samestat(initial_stat, path.stat()):
        raise UserError(f"{path} was replaced while it was being loaded. Load it again.")
    if manifest.static_shape is not None:
        padding_value = tokenizer.pad_id if manifest.get_source_spec().is_text else 0
        session = PaddingSession(session, manifest.inputs, padding_value)
    return LoadedExport(session, tokenizer, manifest)


def require_provider_applies(path: Path, provider: str | None) -> None:
    """Raises `UserError` if an execution provider is given for a model that ONNX Runtime does not run."""
    if provider is not None and path.suffix != ".onnx":
        raise UserError(f"`provider` applies only to an .onnx file. Received: {provider=}, path={path}")


def get_cpu_count() -> int:
    """Returns the number of CPUs on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _create_load_error(runtime_name: str, path: Path, cause: Exception) -> UserError:
    return UserError(f"{runtime_name} cannot load {path}: {' '.join(str(cause).split())}")
