import json

import pytest

from keras_align.data import read_regions


@pytest.fixture(scope="module")
def open_regions(tmp_path_factory):
    """Returns a function that writes each argument, text or a JSON value, to a file and reads them all."""
    directory = tmp_path_factory.mktemp("regions")

    def write_and_read(*contents):
        paths = [directory / f"part{index}" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return read_regions(paths if len(paths) > 1 else paths[0])

    return write_and_read
