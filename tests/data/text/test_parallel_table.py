import csv
import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_align.data import ParallelTable
from keras_align.errors import UserError

PAIRS = [("Hello, Tom.", "Hallo, Tom."), ("one\u2028line", "eine Zeile"), ("Good night", "晚安")]
TAB_SEPARATED = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
SEMICOLON_SEPARATED = TAB_SEPARATED.replace("\t", ";")
SENTENCES = st.text(' ab,;\t"\u2028\x85é', min_size=1, max_size=8).map(str.strip).filter(bool)


def format_rows(template):
    return "".join(template.format(source=source, target=target) + "\n" for source, target in PAIRS)


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("pairs") / "pairs"


def open_table(path, text, *columns):
    path.write_bytes(text.encode())
    return ParallelTable(path, *columns)


@pytest.mark.parametrize(
    "text",
    [
        TAB_SEPARATED,
        SEMICOLON_SEPARATED,
        format_rows('"{source}", "{target}"'),
        format_rows("{source} ||| {target}"),
        format_rows("{source}|{target}"),
        "\ufeff" + TAB_SEPARATED.replace("\n", "\t\r\n\t\r\n").rstrip(),
        "My corpus\n\n" + TAB_SEPARATED,
        "sep=;\nMy corpus;;\nEnglish;German\n" + SEMICOLON_SEPARATED,
        "ID,Target text,SOURCE\n" + format_rows('7,"{target}","{source}"'),
        "id;source;translation;note\n" + format_rows("7;{source};{target};checked"),
        "en;de;source\n" + format_rows("{source};{target};tatoeba"),
        format_rows("en;de\n{source};{target}"),
        "source;target;\n" + format_rows("{source};{target};checked"),
        format_rows("{source}\t{target}\tCC-BY 2.0 (France) Attribution: tatoeba.org"),
        format_json_lines({"id": "7", "translation": {"en": source, "de": target}} for source, target in PAIRS),
        format_json_lines({"target": target, "source": source, "tags": []} for source, target in PAIRS),
        json.dumps([{"en": source, "de": target} for source, target in PAIRS], indent=1),
    ],
)
def test_equivalent_formats_give_the_same_pairs(path, text):
    assert list(open_table(path, text)) == PAIRS


def test_gzip_file_is_streamed_on_each_pass(tmp_path):
    (tmp_path / "pairs.gz").write_bytes(gzip.compress(f"en\tde\n{TAB_SEPARATED}".encode()))
    table = ParallelTable(tmp_path / "pairs.gz")
    assert list(table) == list(table) == PAIRS
    assert table.columns == ("en", "de")


@settings(max_examples=60)
@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=4), st.sampled_from("\t,;"))
def test_csv_writer_output_round_trips(path, pairs, separator):
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=separator).writerows([("source", "target"), *pairs])
    assert list(ParallelTable(path)) == pairs


@pytest.mark.parametrize(
    "pairs",
    [
        [('"It is late.', '"Es ist spät.'), ('Go home."', 'Geh heim."')],
        [('"Open', "Auf"), ('shut"', "zu")],
        [('"Yes."', '"Ja."'), ('He said "no".', "Er verneinte.")],
        [("a", "b"), ("", "no source"), ("no target", ""), ("c", "d")],
        [("English is easy.", "Deutsch ist schwer."), ("Good night", "Gute Nacht")],
        [("dog", "Hund"), ("cat", "Katze")],
    ],
)
def test_tab_separated_rows_without_header_are_read_verbatim(path, pairs):
    table = open_table(path, "".join(f"{source}\t{target}\n" for source, target in pairs))
    assert list(table) == pairs
    assert table.columns is None


def test_multiline_first_cell_is_not_a_title(path):
    table = open_table(path, '"two\nlines",zwei Zeilen\na,b\n')
    assert list(table) == [("two lines", "zwei Zeilen"), ("a", "b")]


def test_skipping_possible_pairs_above_the_header_warns(path):
    with pytest.warns(UserWarning, match="line 2 is the header"):
        assert list(open_table(path, "Corpus, 2024\nsource,target\na,b\n")) == [("a", "b")]


def test_json_fields_are_matched_by_name_and_converted_to_one_line(path):
    records = [{"en": "a\nb", "fr": "c"}, {"fr": 1985, "en": "d"}, {"en": "e", "fr": None}, {"fr": "f"}]
    assert list(open_table(path, format_json_lines(records))) == [("a b", "c"), ("d", "1985"), ("e", ""), ("", "f")]


@pytest.mark.parametrize(
    ("header", "row_template", "columns"),
    [
        ("english;translation;source", "{source};{target};tatoeba", ("english", "translation")),
        ("swahili;translation;source", "{source};{target};tatoeba", ("swahili", "translation")),
        ("text;target;source", "{source};{target};tatoeba", ("text", "target")),
        ("sw;fr;en", "{target};x;{source}", ("en", "sw")),
        ("source;target;sentence1;sentence2", "en;de;{source};{target}", ("sentence1", "sentence2")),
        ("de;fr;en", "{target};x;{source}", ("en", "de")),
        ("English words/sentences;French words/sentences", "{source};{target}", None),
        ("Swahili sentence;Zulu sentence", "{source};{target}", None),
        ("article;highlights", "{source};{target}", None),
        ("eng_Latn;deu_Latn", "{source};{target}", None),
    ],
)
def test_ambiguous_header_lists_its_columns_until_they_are_selected(path, header, row_template, columns):
    text = f"{header}\n{format_rows(row_template)}"
    with pytest.raises(UserError, match="--source-column .*--target-column") as error:
        open_table(path, text)
    for number, name in enumerate(header.split(";"), start=1):
        assert f"{number} {name!r}" in str(error.value)
    columns = columns or tuple(header.split(";"))
    table = open_table(path, text, *columns)
    assert list(table) == PAIRS
    assert table.columns == columns


def test_unknown_multi_word_header_is_not_a_pair(path):
    pairs = [("The chair is made of oak.", "Der Stuhl ist aus Eiche."), ("It folds flat.", "Er ist klappbar.")]
    text = "Product description;Beschreibung des Produkts\n" + "".join(f"{';'.join(pair)}\n" for pair in pairs)
    with pytest.raises(UserError, match="the first row may be a header or a pair"):
        open_table(path, text)
    assert list(open_table(path, text, "Product description", "Beschreibung des Produkts")) == pairs


@pytest.mark.parametrize(
    ("text", "columns", "expected_columns"),
    [
        (format_rows("7\t{target}\t{source}"), (3, 2), None),
        ("id\tde\ten\n" + format_rows("7\t{target}\t{source}"), ("3", "2"), ("en", "de")),
        ("DE\tEN\n" + format_rows("{target}\t{source}"), ("en", "de"), ("EN", "DE")),
        (format_json_lines({"a": {"x": pair[0]}, "b": pair[1]} for pair in PAIRS), ("a.x", "b"), ("a.x", "b")),
    ],
)
def test_columns_are_selected_by_name_or_number(path, text, columns, expected_columns):
    table = open_table(path, text, *columns)
    assert list(table) == PAIRS
    assert table.columns == expected_columns


@pytest.mark.parametrize("columns", [("en", "fr"), (0, 1), (1, 3), ("en", 1), ("en", None)])
def test_invalid_column_selection_raises(path, columns):
    with pytest.raises(UserError, match="Its columns are 1 'en', 2 'de'"):
        open_table(path, f"en\tde\n{TAB_SEPARATED}", *columns)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TAB_SEPARATED + "a\ttab\ttoo many\n", "line 4 has 3 cells"),
        ('a,"b\nc"\nHello, Tom,Hallo\n', "line 3 has 3 cells"),
        ("source,target,\nHello,Hallo, Tom\n", "line 2 has 3 cells"),
        (TAB_SEPARATED + "the rest\n", "line 4 has no"),
        ('a,b\nc,"d\ne,f\n', "line 2: a quotation mark"),
        ("a,b;c\n", "commas as at semicolons"),
        ("source,target\n", "no row"),
        (",text\n0,A dog runs.\n1,A cat sleeps.\n", "one column holds only numbers.*--source-column"),
        ("A good film.\t1\nA bad film.\t0\n", "one column holds only numbers"),
        ("s001\tA dog runs.\ns002\tA cat sleeps.\n", "one column holds only numbers"),
        ("one\ntwo\n", "not a table"),
        (format_rows("7\t{source}\t{target}"), "1 '7', 2 'Hello, Tom.'.*--source-column"),
        ("id,translation\n0,\"{'en': 'A dog.', 'fr': 'Un chien.'}\"\n", "2 'translation'.*--source-column"),
        ('{"en": "a", "de": "b"}\n{"en": "c", "de": \n', "line 2: not valid JSON"),
        ('{"en": "a", "de": "b"}\n{"en": ["c"], "de": "d"}\n', "line 2: expected a string"),
        ('# comment\n{"en": "a", "de": "b"}\n', "line 1: not valid JSON"),
        ('{"en": "a", "de": "\\ud83d"}\n', "surrogate"),
    ],
)
def test_invalid_tables_raise(path, text, message):
    with pytest.raises(UserError, match=message):
        open_table(path, text)
