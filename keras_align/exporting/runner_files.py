"""The Python files that are copied into an export, so that it runs without this package."""

from pathlib import Path

from keras_align import runtime

RUNNER_FILE_NAME = "runner.py"
_RUNTIME_PACKAGE_NAME = "keras_align_runtime"


def read_runner_files() -> dict[Path, bytes]:
    """Returns the content of `runner.py` and of the runtime package, by path relative to the export directory."""
    files = {}
    for module_path in sorted(Path(runtime.__file__).parent.glob("*.py")):
        files[Path(_RUNTIME_PACKAGE_NAME, module_path.name)] = module_path.read_bytes()
    files[Path(RUNNER_FILE_NAME)] = Path(__file__).with_name("runner_script.py").read_bytes()
    return files
