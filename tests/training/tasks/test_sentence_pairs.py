import pytest

from keras_align.data import ParallelTable
from keras_align.errors import UserError
from keras_align.training.tasks.sentence_pairs import align_columns


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("fr,en\nun chat,a cat\n", {}),
        ("FR,EN\nun chat,a cat\n", {}),
        ("en,fr\na cat,un chat\n", {}),
        ("source,target\na cat,un chat\n", {}),
        ("a cat,un chat\n", {}),
        ("en,fr,fr2\na cat,le chat,un chat\n", {"source_column": "en", "target_column": "fr2"}),
    ],
)
def test_table_is_read_in_the_training_direction(tmp_path, content, columns):
    (tmp_path / "table.csv").write_text(content)
    assert list(align_columns(ParallelTable(tmp_path / "table.csv", **columns), ("en", "fr"))) == [("a cat", "un chat")]


def test_reversed_table_without_the_training_columns_raises(tmp_path):
    (tmp_path / "table.csv").write_text("fr,de\nun chat,eine Katze\n")
    with pytest.raises(UserError, match="--source-column"):
        align_columns(ParallelTable(tmp_path / "table.csv"), ("en", "fr"))
