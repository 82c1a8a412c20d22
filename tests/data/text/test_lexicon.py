import numpy as np

import keras_align as ka


def test_rare_translation_of_a_frequent_token_is_omitted():
    pairs = [("the cat", "die mieze")] * 2000 + [("the zebra", "die streifenpferd")]
    tokenizer = ka.Tokenizer.learn(["the cat zebra die mieze streifenpferd"] * 9, 400)
    table = ka.data.learn_lexicon(ka.data.EncodedCorpus(pairs, tokenizer), common=1, per_token=8).translations
    frequent_id, rare_id, rare_translation_id, _ = tokenizer.encode(["the zebra streifenpferd"])[0]
    assert rare_translation_id in table[rare_id]
    assert rare_translation_id not in table[frequent_id]


def test_translations_are_found_in_any_word_order(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_align.data.text.lexicon._LINKS_PER_CHUNK", 1000)
    generator = np.random.default_rng(0)
    dictionary = {"cat": "mieze", "dog": "hund", "bird": "vogel", "fish": "forelle", "goat": "ziege", "pig": "sau"}
    sentences = [generator.choice(list(dictionary), 3, replace=False) for _ in range(200)]
    pairs = [
        (" ".join(words), " ".join(["und", *map(dictionary.get, generator.permutation(words))])) for words in sentences
    ]
    tokenizer = ka.Tokenizer.learn([text for pair in pairs for text in pair], 400)
    corpus = ka.data.EncodedCorpus(pairs, tokenizer)
    ka.data.learn_lexicon(corpus, common=2, per_token=2).save(tmp_path / "lexicon.npz")
    lexicon = ka.data.Lexicon.load(tmp_path / "lexicon.npz")
    assert lexicon.common.tolist() == sorted(tokenizer.encode(["und"])[0])
    for word, translation in dictionary.items():
        (source_id, _), (target_id, _) = tokenizer.encode([word, translation])
        assert lexicon.translations[source_id].tolist() == [source_id, target_id]
