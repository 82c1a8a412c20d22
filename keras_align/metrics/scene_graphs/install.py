"""Installs spaCy's English model, which is not on PyPI, from conda-forge."""

import asyncio
import importlib
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from keras_align.metrics.optional_dependencies import find_package_directory
from keras_align.metrics.scene_graphs.parser import MODEL_NAME, is_model_installed, load_pipeline

_PACKAGE_SPEC = f"spacy-model-{MODEL_NAME} ==3.8.0"
_SHA256 = bytes.fromhex("7f17980c348cfb26040533a7f94aa228740375c5645256b1861a52a546f14a6c")


async def _download_model(directory: Path) -> None:
    find_package_directory("rattler", "spice")
    import rattler
    from rattler.package_streaming import download_and_extract

    try:
        repodata = await rattler.Gateway().query(["conda-forge"], ["noarch"], [_PACKAGE_SPEC], recursive=False)
        [url] = {record.url for records in repodata for record in records if record.sha256 == _SHA256}
        await download_and_extract(rattler.Client(), url, directory, _SHA256)
    except Exception as error:  # rattler's errors have no more specific common base class
        raise OSError(
            f"Could not fetch {_PACKAGE_SPEC} from conda-forge ({error}). "
            f"Alternatively, install the model with: python -m spacy download {MODEL_NAME}"
        ) from error


def install_model() -> None:
    """Installs the model if it is missing, and verifies that it loads."""
    if not is_model_installed():
        with tempfile.TemporaryDirectory() as directory:
            asyncio.run(_download_model(Path(directory)))
            for package_path in Path(directory, "site-packages").iterdir():
                destination = Path(sysconfig.get_path("purelib"), package_path.name)
                shutil.copytree(package_path, destination, dirs_exist_ok=True)
        importlib.invalidate_caches()
    load_pipeline()


if __name__ == "__main__":
    try:
        install_model()
    except (OSError, ImportError) as error:
        sys.exit(f"Error: {error}")
    print(f"{MODEL_NAME} is installed.")
