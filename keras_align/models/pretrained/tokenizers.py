"""Reads the tokenizer of a T5 or Marian checkpoint."""

import base64
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from keras_align.arguments import require_choice
from keras_align.errors import UserError
from keras_align.models.pretrained.files import read_json_object
from keras_align.runtime.tokenizer_archive import TokenizerArchive, VocabularySpec
from keras_align.text import Tokenizer

_DEFAULT_SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_DEFAULT_SENTINEL_COUNT = 100
# Fractions of a SentencePiece model's pieces. A correct OPUS-MT vocabulary lacks a few rare ones.
_FULL_COVERAGE = 0.9
_MIN_SOURCE_COVERAGE = 0.5
_TOKENIZER_CLASSES = ("T5Tokenizer", "MT5Tokenizer", "MarianTokenizer")
# transformers splits T5's text at Unicode whitespace. T5's normalization rules cover all of it but this character.
_NEXT_LINE = "\x85"


class _AddedToken(NamedTuple):
    token_id: int
    is_special: bool


@dataclasses.dataclass(frozen=True)
class _Settings:
    """What a checkpoint's JSON files say about its tokenizer."""

    options: dict[str, Any]
    added_tokens: dict[str, _AddedToken]
    tokenizer_json: dict[str, Any]

    def get_token(self, name: str) -> str:
        return _get_content(self.options.get(name) or _DEFAULT_SPECIAL_TOKENS[name])

    def get_special_tokens(self) -> list[str]:
        names = [*_DEFAULT_SPECIAL_TOKENS, "bos_token", "sep_token", "cls_token", "mask_token"]
        tokens = [self.get_token(name) for name in names if name in _DEFAULT_SPECIAL_TOKENS or self.options.get(name)]
        for name in ("additional_special_tokens", "extra_special_tokens"):
            extra_tokens = self.options.get(name) or []
            tokens += map(_get_content, extra_tokens.values() if isinstance(extra_tokens, dict) else extra_tokens)
        return [*tokens, *(content for content, token in self.added_tokens.items() if token.is_special)]


def load_tokenizer(directory: Path, config: Mapping[str, Any], source_prefix: str = "") -> Tokenizer:
    """Loads a checkpoint's tokenizer.

    Args:
        directory: The checkpoint. For T5 it holds `spiece.model` or `tokenizer.json`; for Marian `source.spm`,
            `target.spm` and `vocab.json`, and `target_vocab.json` if the vocabularies are separate.
        config: The content of its `config.json`, which gives `model_type`, the special ids and the embedding sizes.
        source_prefix: Text to put before each source sentence, such as `"summarize: "` or `">>fra<<"`.

    Returns:
        A tokenizer that gives the ids of transformers, and its text with `skip_special_tokens=True`.

    Raises:
        UserError: If a file is missing or damaged, contradicts `config`, or uses an unsupported option.
    """
    require_choice("model_type", config.get("model_type"), ("t5", "mt5", "marian"))
    try:
        archive = _read_archive(directory, config)
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"The tokenizer files in {directory} have an unexpected structure: {error!r}") from error
    return Tokenizer(archive.to_bytes()).with_source_prefix(source_prefix)


def _read_archive(directory: Path, config: Mapping[str, Any]) -> TokenizerArchive:
    settings = _read_settings(directory)
    is_marian = config["model_type"] == "marian"
    read_vocabularies = _read_marian_vocabularies if is_marian else _read_t5_vocabularies
    source, target = read_vocabularies(directory, config, settings)
    pad_id = _get_special_id(config, "pad_token", settings, source, target)
    start_id = config.get("decoder_start_token_id", pad_id)
    if not isinstance(start_id, int) or not 0 <= start_id < target.size:
        raise UserError(
            f"`decoder_start_token_id` must be an integer from 0 to {target.size - 1}. "
            f"Received: decoder_start_token_id={start_id!r}"
        )
    return TokenizerArchive(
        source,
        target,
        pad_id=pad_id,
        start_id=start_id,
        end_id=_get_special_id(config, "eos_token", settings, source, target),
        has_language_codes=is_marian,
        space_characters="" if is_marian else _NEXT_LINE,
        strips_spaces=is_marian,
        joins_punctuation=bool(settings.options.get("clean_up_tokenization_spaces")),
    )


def _read_settings(directory: Path) -> _Settings:
    tokenizer_json = _read_json(directory / "tokenizer.json", is_required=False)
    options = _read_json(directory / "special_tokens_map.json", is_required=False)
    options |= _read_json(directory / "tokenizer_config.json", is_required=False)
    # Some checkpoints pair T5's architecture with a byte-level or BPE tokenizer.
    tokenizer_class = options.get("tokenizer_class") or _TOKENIZER_CLASSES[0]
    require_choice("tokenizer_class", tokenizer_class.removesuffix("Fast"), _TOKENIZER_CLASSES)
    for name in ("sp_model_kwargs", "split_special_tokens"):
        if options.get(name):
            raise UserError(f"The tokenizer option `{name}` is not supported. Received: {name}={options[name]}")
    # Each generation of transformers lists added tokens in another file.
    legacy_ids = _read_json(directory / "added_tokens.json", is_required=False)
    entries = [{"content": content, "id": token_id} for content, token_id in legacy_ids.items()]
    entries += tokenizer_json.get("added_tokens", [])
    entries += [{**entry, "id": int(key)} for key, entry in options.get("added_tokens_decoder", {}).items()]
    added_tokens = {}
    for entry in entries:
        # Old checkpoints mark T5's sentinels `single_word`; their `tokenizer.json`, which takes effect, does not.
        if entry.get("single_word") and not entry.get("special"):
            raise UserError(f"The added token {entry['content']!r} sets `single_word`, which is not supported.")
        added_tokens[entry["content"]] = _AddedToken(entry["id"], bool(entry.get("special")))
    return _Settings(options, added_tokens, tokenizer_json)


def _read_t5_vocabularies(
    directory: Path, config: Mapping[str, Any], settings: _Settings
) -> tuple[VocabularySpec, VocabularySpec]:
    model_path = directory / "spiece.model"
    if model_path.is_file():
        model = _read_sentencepiece_model(model_path)
    elif settings.tokenizer_json:
        model = _convert_tokenizer_json(settings, directory / "tokenizer.json")
    else:
        raise UserError(f"{directory} has no tokenizer: it must hold spiece.model or tokenizer.json.")
    pieces = _list_pieces(model)
    if settings.tokenizer_json:
        json_pieces = [entry[0] for entry in settings.tokenizer_json["model"]["vocab"]]
        if json_pieces[: len(pieces)] != pieces:  # a vocabulary that was retrained or trimmed, beside a stale file
            model = _convert_tokenizer_json(settings, directory / "tokenizer.json")
        pieces = json_pieces
    ids = {piece: token_id for token_id, piece in enumerate(pieces)}
    # mT5's sentinels are ordinary pieces. T5's follow the pieces, in descending order.
    if not ids.keys() & {"<extra_id_0>", "▁<extra_id_0>"}:
        sentinel_count = settings.options.get("extra_ids", _DEFAULT_SENTINEL_COUNT)
        last_id = len(pieces) + sentinel_count - 1
        sentinels = {f"<extra_id_{index}>": _AddedToken(last_id - index, True) for index in range(sentinel_count)}
        settings = dataclasses.replace(settings, added_tokens=sentinels | settings.added_tokens)
    ids |= {content: token.token_id for content, token in settings.added_tokens.items()}
    vocabulary = _create_vocabulary(model, ids, config["vocab_size"], settings)
    return vocabulary, vocabulary


def _read_marian_vocabularies(
    directory: Path, config: Mapping[str, Any], settings: _Settings
) -> tuple[VocabularySpec, VocabularySpec]:
    source_ids = _read_json(directory / "vocab.json")
    source_ids |= {content: token.token_id for content, token in settings.added_tokens.items()}
    has_separate_vocabularies = settings.options.get("separate_vocabs")
    target_ids = _read_json(directory / "target_vocab.json") if has_separate_vocabularies else source_ids
    source_size = config["vocab_size"]
    has_shared_embedding = config.get("share_encoder_decoder_embeddings", True)
    target_size = source_size if has_shared_embedding else config.get("decoder_vocab_size") or source_size
    source = _create_vocabulary(_read_sentencepiece_model(directory / "source.spm"), source_ids, source_size, settings)
    target = _create_vocabulary(_read_sentencepiece_model(directory / "target.spm"), target_ids, target_size, settings)
    # Some published models with two vocabularies have only the target's, and read most source words as unknown.
    source_coverage = _compute_coverage(source)
    is_source_missing = source_coverage < _MIN_SOURCE_COVERAGE and _compute_coverage(target) > _FULL_COVERAGE
    if is_source_missing and not has_separate_vocabularies:
        raise UserError(
            f"{directory / 'vocab.json'} has the pieces of target.spm, but only {source_coverage:.0%} of those of "
            "source.spm. Rename it to target_vocab.json, save the source's vocabulary as vocab.json, and set "
            "`separate_vocabs` to true in tokenizer_config.json."
        )
    return source, target


def _compute_coverage(vocabulary: VocabularySpec) -> float:
    """Returns the fraction of the SentencePiece model's pieces that have an id."""
    pieces = _list_pieces(vocabulary.model)
    return len(vocabulary.ids.keys() & pieces) / len(pieces)


def _create_vocabulary(model: bytes, ids: dict[str, int], size: int, settings: _Settings) -> VocabularySpec:
    for piece, token_id in ids.items():
        if not isinstance(token_id, int) or not 0 <= token_id < size:
            raise UserError(
                f"The token {piece!r} has the id {token_id!r}, but the model's embedding has {size} rows. "
                "After adding tokens, call `resize_token_embeddings` before saving the checkpoint."
            )
    unknown_token = settings.get_token("unk_token")
    if unknown_token not in ids:
        raise UserError(f"The tokenizer's vocabulary lacks its `unk_token`, {unknown_token!r}.")
    special_tokens = ids.keys() & settings.get_special_tokens()
    literal_tokens = special_tokens | (ids.keys() & settings.added_tokens)
    return VocabularySpec(model, ids, size, unknown_token, sorted(literal_tokens - {""}), sorted(special_tokens))


def _get_special_id(config: Mapping[str, Any], name: str, settings: _Settings, *vocabularies: VocabularySpec) -> int:
    """Returns the id of the special token `name`, on which the config and both vocabularies must agree."""
    token = settings.get_token(name)
    vocabulary_ids = [vocabulary.ids.get(token) for vocabulary in vocabularies]
    token_id = config.get(f"{name}_id")
    if isinstance(token_id, list) and len(token_id) == 1:
        (token_id,) = token_id
    if token_id is None:
        token_id = vocabulary_ids[0]
    if token_id is None or any(vocabulary_id != token_id for vocabulary_id in vocabulary_ids):
        raise UserError(
            f"`{name}_id` must be the id of {token!r} in the source and target vocabularies, {vocabulary_ids}. "
            f"Received: {name}_id={token_id}"
        )
    return int(token_id)


def _convert_tokenizer_json(settings: _Settings, path: Path) -> bytes:
    """Rebuilds the SentencePiece model from which a `tokenizer.json` was made; transformers 5 saves only that file."""
    description = settings.tokenizer_json["model"]
    model_type = description.get("type", "Unigram" if "unk_id" in description else None)
    if model_type != "Unigram":
        raise UserError(f"{path} must describe a Unigram model. Received: model.type={model_type}")
    model = ModelProto()
    normalizer = settings.tokenizer_json.get("normalizer")
    for step in normalizer.get("normalizers", [normalizer]) if normalizer else []:
        is_space_removal = step["type"] == "Strip" or step.get("pattern") == {"Regex": " {2,}"}
        if step["type"] == "Precompiled":
            model.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"] or "")
        elif not is_space_removal:  # SentencePiece removes extra spaces by default
            raise UserError(f"{path} has a normalizer that is not supported. Received: type={step['type']}")
    model.trainer_spec.byte_fallback = bool(description.get("byte_fallback"))
    byte_pieces = {f"<0x{byte:02X}>" for byte in range(256) if model.trainer_spec.byte_fallback}
    piece_types = ModelProto.SentencePiece
    for token_id, (piece, score) in enumerate(description["vocab"]):
        if token_id == description["unk_id"]:
            piece_type = piece_types.UNKNOWN
        elif piece in byte_pieces:
            piece_type = piece_types.BYTE
        else:
            piece_type = piece_types.CONTROL if piece in settings.added_tokens else piece_types.NORMAL
        model.pieces.add(piece=piece, score=score, type=piece_type)
    return _require_sentencepiece_model(model.SerializeToString(), path)


def _list_pieces(model: bytes) -> list[str]:
    return [piece.piece for piece in ModelProto.FromString(model).pieces]


def _get_content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _read_sentencepiece_model(path: Path) -> bytes:
    return _require_sentencepiece_model(_require_file(path).read_bytes(), path)


def _require_sentencepiece_model(model: bytes, path: Path) -> bytes:
    try:
        sentencepiece.SentencePieceProcessor().load_from_serialized_proto(model)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{path} does not hold a valid SentencePiece model: {error}") from None
    return model


def _read_json(path: Path, is_required: bool = True) -> dict[str, Any]:
    if not is_required and not path.exists():
        return {}
    return read_json_object(_require_file(path))


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"The tokenizer file {path} is missing.")
    return path
