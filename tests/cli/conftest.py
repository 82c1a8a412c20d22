import pytest

from support.echo_model import write_echo_export


@pytest.fixture(scope="module", autouse=True)
def isolate_feature_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def echo_model_path(tmp_path_factory):
    return write_echo_export(tmp_path_factory.mktemp("echo"))
