"""WordNet 3.0 synsets, read from the tables in METEOR's jar, which the official SPICE also uses."""

import functools
import zipfile

from keras_align.metrics.optional_dependencies import find_meteor_jar

# WordNet's regular inflections of nouns, verbs and adjectives, as (suffix, replacement).
_SUFFIX_RULES = (
    *(("s", ""), ("ses", "s"), ("xes", "x"), ("zes", "z"), ("ches", "ch"), ("shes", "sh"), ("men", "man")),
    *(("ies", "y"), ("es", ""), ("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", "")),
    *(("er", ""), ("est", ""), ("er", "e"), ("est", "e")),
)


@functools.lru_cache(maxsize=1 << 16)
def get_synsets(word: str) -> frozenset[str]:
    """Returns the synset ids of a lowercase word and of its base forms, in any part of speech."""
    synset_table = _load_table("synsets")
    forms = (word, *_find_base_forms(word))
    return frozenset(synset for form in forms for synset in synset_table.get(form, "").split())


def _find_base_forms(word: str) -> list[str]:
    irregular_forms = _load_irregular_forms()
    if word in irregular_forms:
        return irregular_forms[word]
    if word.endswith("ss") or len(word) <= 2:
        return []
    stems = (word.removesuffix(suffix) + replacement for suffix, replacement in _SUFFIX_RULES if word.endswith(suffix))
    return [stem for stem in stems if stem in _load_table("synsets")][:1]


@functools.cache
def _load_table(name: str) -> dict[str, str]:
    """Reads a table whose lines alternate between a word and its space-separated values."""
    with zipfile.ZipFile(find_meteor_jar("spice")) as jar:
        lines = jar.read(f"synonym/english.{name}").decode("utf-8").splitlines()
    return dict(zip(lines[::2], lines[1::2], strict=True))


@functools.cache
def _load_irregular_forms() -> dict[str, list[str]]:
    """Returns the base forms of each irregular inflection."""
    base_forms: dict[str, list[str]] = {}
    for base_form, inflections in _load_table("exceptions").items():
        for inflection in inflections.split():
            base_forms.setdefault(inflection, []).append(base_form)
    return base_forms
