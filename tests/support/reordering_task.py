"""Writes a synthetic translation task with known word links: train, valid and test, as .source, .target and .links.

    python tests/support/reordering_task.py OUTPUT_DIRECTORY

The source is "subject verb object (preposition object)", with an optional article and up to two adjectives before
each noun. The target drops articles, puts adjectives after their noun in reverse order, moves the prepositional
phrase before the object with a postposition, and ends with the verb. The words are random, and most are tokenized
into several pieces.
"""

import argparse
import itertools
import random
from pathlib import Path

SPLIT_SIZES = {"train": 4000, "valid": 300, "test": 500}
WORD_CLASS_SIZES = {"noun": 20, "adjective": 12, "verb": 8, "preposition": 4}


def generate_lexicon(consonants: str) -> dict[str, list[str]]:
    rng = random.Random(consonants)
    syllables = [consonant + vowel for consonant in consonants for vowel in "aeiou"]
    sampled_words = ("".join(rng.choices(syllables, k=rng.randint(1, 4))) for _ in range(500))
    unique_words = iter(dict.fromkeys(sampled_words))
    return {word_class: list(itertools.islice(unique_words, size)) for word_class, size in WORD_CLASS_SIZES.items()}


SOURCE_LEXICON = generate_lexicon("bdgklm")
TARGET_LEXICON = generate_lexicon("nprstv")


def generate_example(rng: random.Random) -> tuple[str, str, str]:
    """Returns a source sentence, its target sentence and their links in Pharaoh format."""
    source_words: list[str] = []
    translations: dict[int, str] = {}

    def append_word(word_class: str) -> int:
        """Returns the new word's source index."""
        lexicon_index = rng.randrange(WORD_CLASS_SIZES[word_class])
        translations[len(source_words)] = TARGET_LEXICON[word_class][lexicon_index]
        source_words.append(SOURCE_LEXICON[word_class][lexicon_index])
        return len(source_words) - 1

    def append_noun_phrase() -> list[int]:
        """Returns the source indices of the phrase's words, in target order."""
        source_words.extend(["the"] * rng.randint(0, 1))
        adjective_indices = [append_word("adjective") for _ in range(rng.randint(0, 2))]
        return [append_word("noun"), *reversed(adjective_indices)]

    subject_indices = append_noun_phrase()
    verb_index = append_word("verb")
    object_indices = append_noun_phrase()
    prepositional_indices = []
    if rng.random() < 0.5:
        preposition_index = append_word("preposition")
        prepositional_indices = [*append_noun_phrase(), preposition_index]
    target_order = [*subject_indices, *prepositional_indices, *object_indices, verb_index]
    links = [f"{source_index}-{target_index}" for target_index, source_index in enumerate(target_order)]
    return " ".join(source_words), " ".join(translations[index] for index in target_order), " ".join(links)


def write_task(output_directory: Path, split_sizes: dict[str, int] = SPLIT_SIZES) -> None:
    """The examples are unique, so the splits are disjoint."""
    rng = random.Random(0)
    unique_examples: dict[tuple[str, str, str], None] = {}
    while len(unique_examples) < sum(split_sizes.values()):
        unique_examples[generate_example(rng)] = None
    shuffled_examples = iter(rng.sample(list(unique_examples), len(unique_examples)))
    output_directory.mkdir(parents=True, exist_ok=True)
    for split, size in split_sizes.items():
        columns = zip(*itertools.islice(shuffled_examples, size), strict=True)
        for suffix, lines in zip(("source", "target", "links"), columns, strict=True):
            (output_directory / f"{split}.{suffix}").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", type=Path)
    write_task(parser.parse_args().output_directory)
