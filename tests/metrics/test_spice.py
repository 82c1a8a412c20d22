import random
import sys

import pytest

from keras_align.errors import UserError
from keras_align.metrics import parse_captions, read_scene_graph, spice
from keras_align.metrics.scene_graphs import parser

pytest.importorskip("pycocoevalcap", reason='SPICE requires pip install ".[spice]"')
requires_spacy_model = pytest.mark.skipif(
    not parser.is_model_installed(), reason=f"spaCy's English model is missing; run: {parser.INSTALL_COMMAND}"
)


@pytest.mark.parametrize(
    ("hypothesis", "references", "match_count", "tuple_count"),
    [
        ("(cat, on, mat)", ["(cat, under, mat)"], 2, 3 + 3),
        ("(cat, on, mat)", ["(mat, on, cat)"], 2, 3 + 3),
        ("(Sofa, is, big)", ["(couch, is, large)"], 2, 2 + 2),
        ("(geese), (benches)", ["(goose), (bench), (car)"], 2, 2 + 3),
        ("(sofa)", ["(sofa, is, red)", "(couch, is, red), (couch, is, old)"], 1, 1 + 3),
        ("(sofa), (couch), (zxqv)", ["(zxqv)"], 1, 2 + 1),
        ("", ["(cat)"], 0, 0 + 1),
    ],
)
def test_graph_inputs_are_matched_with_synonyms(hypothesis, references, match_count, tuple_count):
    result = spice([read_scene_graph(hypothesis)], [[read_scene_graph(text) for text in references]])
    assert result.score == pytest.approx(100 * 2 * match_count / tuple_count)


@pytest.mark.parametrize("seed", range(20))
def test_score_without_synonyms_is_the_f1_of_tuple_sets(seed):
    rng = random.Random(seed)
    graphs = [[tuple(rng.choices(["qa", "qb", "qc"], k=rng.randint(1, 3))) for _ in range(4)] for _ in range(3)]

    def add_object_tuples(tuples):
        subjects = {elements[:1] for elements in tuples}
        objects = {elements[2:] for elements in tuples if len(elements) == 3}
        return {*tuples, *subjects, *objects}

    hypothesis_tuples = add_object_tuples(graphs[0])
    reference_tuples = add_object_tuples(graphs[1] + graphs[2])
    expected = 100 * 2 * len(hypothesis_tuples & reference_tuples) / (len(hypothesis_tuples) + len(reference_tuples))
    assert spice(graphs[:1], [graphs[1:]]).score == pytest.approx(expected)


@pytest.mark.parametrize("text", ["a cat", "(cat, on, mat", "(a, b, c, d)", "(cat, , mat)"])
def test_malformed_notation_raises(text):
    with pytest.raises(UserError, match="not a scene graph"):
        read_scene_graph(text)


def test_references_that_are_not_lists_of_graphs_raise():
    graph = [("cat", "on", "mat")]
    with pytest.raises(UserError, match="list of such graphs"):
        spice([graph], [graph])


@pytest.mark.integration
@pytest.mark.xdist_group("spacy")
@requires_spacy_model
@pytest.mark.parametrize(
    ("caption", "graph"),
    [
        (
            "A young girl standing on top of a tennis court.",
            "(girl, young), (girl, stand on top of, court), (court, tennis)",
        ),
        ("Two dogs are sleeping.", "(dog, two), (dog, sleep)"),
        ("the man 's hat is red and white", "(man, have, hat), (hat, red), (hat, white)"),
        ("A man and a woman hold a kite.", "(man, hold, kite), (woman, hold, kite)"),
        ("There is a cat next to a bowl.", "(cat, next to, bowl)"),
        ("A boy who is wearing a t-shirt", "(boy, wear, t-shirt)"),
        ("A lot of birds in the sky", "(bird, in, sky)"),
        ("pole holding power lines", "(pole, hold, line), (line, power)"),
        ("A woman is brushing her teeth.", "(woman, brush, tooth), (woman, have, tooth)"),
    ],
)
def test_captions_parse_to_the_expected_graphs(caption, graph):
    [tuples] = parse_captions([caption])
    assert {elements for elements in tuples if len(elements) > 1} == set(read_scene_graph(graph))


@pytest.mark.integration
@pytest.mark.xdist_group("spacy")
@requires_spacy_model
def test_mixed_captions_and_graphs_score_equally_regardless_of_case_and_spacing():
    hypotheses = ["A cat sits on a sofa.", "a CAT  sits\non a sofa .", [("cat", "sit on", "sofa")], "", "..."]
    result = spice(hypotheses, [["A black cat is sitting on a couch."]] * 5)
    assert result.sentences == pytest.approx([600 / 7] * 3 + [0, 0])
    assert result.score == pytest.approx(600 / 7 * 3 / 5)


@pytest.mark.integration
@pytest.mark.xdist_group("spacy")
@pytest.mark.parametrize(("module_name", "message"), [("spacy", r"\.\[spice\]"), (parser.MODEL_NAME, "graphs.install")])
def test_missing_dependency_error_has_the_install_command(module_name, message, monkeypatch):
    pytest.importorskip("spacy")
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(ImportError, match=message):
        parser.load_pipeline.__wrapped__()
