"""The package uses only the public APIs of Keras and TensorFlow. import-linter checks its own layering."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parent.parent / "keras_align"
PRIVATE_MODULE_PATTERN = re.compile(r"^(keras\.src|(tensorflow|tf)\.python)\b|^(keras|tensorflow|tf)\b.*\._[^_]")
NAMED_TUPLE_ATTRIBUTES = {"_asdict", "_fields", "_make", "_replace"}
SOURCES = {path: path.read_text(encoding="utf-8") for path in PACKAGE_DIRECTORY.rglob("*.py")}


def list_defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def find_private_names(tree, defined_names):
    """Returns the private modules that `tree` uses, and the private attributes that are not in `defined_names`."""
    dotted_names = set()
    attributes = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            dotted_names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            dotted_names.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            dotted_names.add(ast.unparse(node))
            attributes.add(node.attr)
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            attributes.add(str(node.slice.value))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            attributes.add(ast.unparse(node.args[1]).strip("'"))
    private_attributes = {name for name in attributes if re.fullmatch(r"_[a-z]\w{3,}", name)}
    private_modules = set(filter(PRIVATE_MODULE_PATTERN.search, dotted_names))
    return private_modules | (private_attributes - defined_names - NAMED_TUPLE_ATTRIBUTES)


def test_package_uses_no_private_api():
    trees = {path: ast.parse(source) for path, source in SOURCES.items()}
    defined_names = {name for tree in trees.values() for name in list_defined_names(tree)}
    private_names = {path.name: find_private_names(tree, defined_names) for path, tree in trees.items()}
    assert {name: found for name, found in private_names.items() if found} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from keras.src import backend",
        "from keras import src",
        "import tensorflow.python.framework",
        "tf.python.ops.foo()",
        "self._get_variable_index(variable)",
        "vars(layer)['_layers']",
        "getattr(x, '_keras_mask', None)",
    ],
)
def test_private_api_use_is_detected(source):
    assert find_private_names(ast.parse(source), defined_names=set())
