"""The COCO scorer's tokenization: lowercase Penn Treebank tokens without punctuation.

The rules reproduce the observed output of the Stanford tokenizer 3.4.1, including its quirks, because published
scores depend on them.
"""

import re
import unicodedata
import warnings
from collections.abc import Sequence

from keras_align.metrics.score import validate_text_corpus
from keras_align.metrics.writing_systems import detect_unsegmented_tokenizer

# Combining marks and the vowel signs of Hebrew, Arabic, Indic scripts and Thai are not in `\w`.
_COMBINING_MARK = r"(?!\w)[\u0300-\u036f\u05b0-\u05c7\u064b-\u065f\u0900-\u0963\u0981-\u0dff\u0e31-\u0e4e]"
_LETTER = rf"(?:[^\W\d_²³¹¼-¾]|{_COMBINING_MARK})"
_ALNUM = rf"(?:[^\W_²³¹¼-¾]|{_COMBINING_MARK})"
_WORD_PART = rf"(?:[dDoOlL]'{_ALNUM})?{_ALNUM}+"
_SLASHED_PART = r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
_CLITIC = r"'(?i:[smd]|re|ve|ll)"
_INITIALS = r"[A-Za-z](?:\.[A-Za-z])+\."
_ABBREVIATIONS = (
    "mr mrs ms dr drs prof sen rep gov lt col gen adm rev maj sgt cpl pvt capt st ste mt ft ave blvd rd sq "
    "jr sr bros inc co corp ltd dept univ assn intl natl bldg etc vs al cf est ext tel ph.d "
    "jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri "
    "ala ariz calif colo conn ct fla ga ind kan ky md mich minn mo mont neb nev okla penn tenn va vt wis wyo"
)
# Abbreviations of US states that are ordinary words in lowercase.
_CASE_SENSITIVE_ABBREVIATIONS = "Ark Del Ill La Mass Miss Ore Pa Tex Wash"
_SENTENCE_START_WORDS = "A An The There This That These It He She They We In At As But One Some Many"


def _build_alternation(words: str) -> str:
    return "(?:" + "|".join(map(re.escape, words.split())) + ")"


# The longest match wins, and the earlier rule on a tie. Text after a `token` group is trailing context: it counts
# toward the match length but is not consumed.
_RULES = [
    re.compile(rule)
    for rule in (
        r"(?i)(?P<token>can(?=not)|gon(?=na)|wan(?=na)|got(?=ta)|lem(?=me)|gim(?=me))(?:not|na|ta|me)",
        r"(?i)(?P<token>'t)(?:is|was)",
        r"(?i)(?P<token>[a-z]*[a-mo-z])n't",
        rf"(?P<token>{_WORD_PART}){_CLITIC}",
        rf"(?P<token>{_CLITIC}|(?i:n't))(?![A-Za-z])",
        r"(?i)'n'|'n\b|'em|'till?|'cause|'[2-9]0s|'\d\d(?!\S)|ol'|somethin'|dunkin'|c'mon|y'(?=[a-z])|[ldj]'",
        rf"[A-HJ-XZn]'{_LETTER}{{2,}}|{_LETTER}+[aeiouyAEIOUY]'[aeiouA-Z]{_LETTER}*",
        r"</?[A-Za-z][\w:.-]*/?>",
        r"https?://[^\s\"<>|()]*[^\s\"<>|().!?{},-]",
        r"\w[\w.+-]*@[\w-]+(?:\.[\w-]+)*",
        rf"#{_LETTER}+|@[A-Za-z_]\w*",
        rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*",
        rf"{_WORD_PART}(?:[-_]{_WORD_PART})*",
        rf"[A-Za-z0-9][A-Za-z0-9.,]*(?:-(?:{_INITIALS}|[A-Za-z0-9]+))+",
        rf"{_SLASHED_PART}(?:/{_SLASHED_PART}){{1,2}}",
        r"[A-Z]+(?:[&+][A-Z]+)+|(?i:c\+\+|[cf]#)|[A-Z]*\$",
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
        r"(?:\d{1,4}[- ])?\d{1,4}/\d{1,4}",
        rf"{_INITIALS}|(?i:{_build_alternation(_ABBREVIATIONS)})\."
        rf"|{_build_alternation(_CASE_SENSITIVE_ABBREVIATIONS)}\.",
        rf"[A-Za-z]\.(?!\s*$|\s+{_build_alternation(_SENTENCE_START_WORDS)}\s)",
        r"(?i:no|nos|fig|figs|art|ca|pp)\.(?=\s?\d)",
        rf"{_WORD_PART}(?:-{_WORD_PART})*\.(?=[,;:])",
        r"[<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]](?![A-Za-z])",
        r"\.{3,}|-{2,}|[?!]+|\*+|_+|#+|@+|<<|>>|''|.",
    )
]
# Fast path: most of a caption is plain words, which need none of the rules.
_PLAIN_WORDS_PATTERN = re.compile(r"(?:\s+|(?!(?i:cannot|gonna|wanna|gotta|lemme|gimme)\b)[A-Za-z]+(?!\S))*")

_HTML_ENTITIES = {"&amp;": "&", "&quot;": '"', "&apos;": "'", "&lt;": "<", "&gt;": ">", "&nbsp;": " "}
_HTML_ENTITY_PATTERN = re.compile("|".join(_HTML_ENTITIES))
_INPUT_REPLACEMENTS = str.maketrans({"’": "'", "\u00ad": None, "\u200b": " ", "\ufeff": " "})
# The scorer keeps brackets by accident: it filters their uppercase names after lowercasing the tokens.
_TOKEN_REPLACEMENTS = str.maketrans(
    {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
    | {"€": "$", "£": "#", "¢": "cents", "¼": "1/4", "½": "1/2", "¾": "3/4", " ": "\u00a0"}
)
_DROPPED_TOKEN_PATTERN = re.compile(r"\.+|-{1,4}|''|[?!,:;'`\"‘“”„«»‹›–—…\x00-\x1f\x7f\ufe0f\U0001f000-\U0001faff]")


def tokenize_caption(caption: str) -> str:
    """Tokenizes a caption as the COCO scorer does.

    Args:
        caption: Raw text.

    Returns:
        The lowercase tokens, without punctuation, joined by spaces.
    """
    text = unicodedata.normalize("NFC", caption)
    text = _HTML_ENTITY_PATTERN.sub(lambda entity: _HTML_ENTITIES[entity.group()], text)
    text = text.translate(_INPUT_REPLACEMENTS)
    tokens: list[str] = []
    position = 0
    while position < len(text):
        plain_match = _PLAIN_WORDS_PATTERN.match(text, position)
        if plain_match and plain_match.end() > position:
            tokens += plain_match.group().split()
            position = plain_match.end()
        else:
            token = _match_token(text, position)
            position += len(token)
            if not _DROPPED_TOKEN_PATTERN.fullmatch(token):
                tokens.append(token.translate(_TOKEN_REPLACEMENTS))
    return " ".join(tokens).lower()


def _match_token(text: str, start: int) -> str:
    matches = (match for rule in _RULES if (match := rule.match(text, start)))
    longest_match = max(matches, key=re.Match.end)
    return longest_match.groupdict().get("token", longest_match.group())


def prepare_captions(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], tokenized: bool
) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
    """Validates a corpus, and tokenizes it unless `tokenized` is true."""
    validate_text_corpus(hypotheses, references)
    if tokenized:
        return hypotheses, references
    if detect_unsegmented_tokenizer(references):
        message = "The references have no spaces, so each clause is scored as one word. Segment them into words."
        warnings.warn(message, stacklevel=3)
    return list(map(tokenize_caption, hypotheses)), [list(map(tokenize_caption, texts)) for texts in references]


def format_caption_signature(metric_name: str, tokenized: bool) -> str:
    """Returns the `Score.signature` of a caption metric."""
    return f"{metric_name}|tok:{'none' if tokenized else 'coco'}"
