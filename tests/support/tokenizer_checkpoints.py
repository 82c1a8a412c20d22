"""Small tokenizers in the file layouts of T5, mT5 and Marian checkpoints, and sentences that are hard to encode.

The pieces are listed instead of learned, so that a recording stays valid for every SentencePiece version.
"""

import base64
import functools
import io
import json
import string
from pathlib import Path

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

PIECE_TYPES = sentencepiece_model_pb2.ModelProto.SentencePiece
ENGLISH_PIECES = ["▁a", "▁the", "▁dog", "▁runs", "▁man", "▁A", "▁translate", "ing", "er", "▁.", "▁'", "n't", "é", "..."]
GERMAN_PIECES = ["▁ein", "▁der", "▁Hund", "▁rennt", "▁Mann", "▁A", "en", "er", "▁.", "▁,", "ü", "ß"]
EDGE_CASE_SENTENCES = [
    *["", " ", "\t \n", "a", "A dog runs.", "ein Hund rennt , der Mann .", "  the   dog \t runs  ", "a\r\nb\nc"],
    *["the <extra_id_0> runs<extra_id_1>.", "<extra_id_2><extra_id_1>", "<extra_id_99> <extra_id_100> <extra_id_"],
    *["a</s>b", "a </s> b", "</s>", "<pad> a <pad>", "<unk>", "a<unk><unk> b", "<s> a", "< /s>", "<</s>>"],
    *[">>fra<< a dog", ">>deu<<a dog", ">>xyz<< a", " >>fra<< a", "a >>fra<< b", ">>fra<<", ">>fra a", ">><<"],
    *[">>fra<< >>deu<< a", "a</s>>>fra<< b", ">>f\nra<< a << b", "a {dog} <sep> runs", "a<sep>b{{c"],
    *["🙂", "a 🙂🙂 b", "👩‍👩‍👧 ❤️ 🇩🇪", "東京 に行く。", "한국어 문장", "مرحبا بالعالم", "नमस्ते दुनिया", "Привет, мир"],
    *["a\x00b", "a\x01\x1f\x7fb", "a\x0bb\x0cc", "a\x85b", "a\u2028b\u2029c", "\ufeffa\u200bb\u200d", "a\xadb\ufffd"],
    *["a\xa0b\u3000c\u2003d\u202fe\u1680f", "▁a▁▁b ▁", "Ｆｕｌｌ ｗｉｄｔｈ！", "ﬁne ﬂour ½ m² ㎏ ① ™ …", "ｶﾞｷﾞ"],
    *["Cafe\u0301 café", "Gru\u0308ße", "ü", "üß ß ü", "´a ¨b", "wait... what ?! I do n't , it 's ' so ' ."],
]


@functools.cache
def get_normalizer_spec():
    """SentencePiece's default `nmt_nfkc` rules, which T5 and OPUS-MT use."""
    model = io.BytesIO()
    options = {"vocab_size": 10, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["a b"]), model_writer=model, **options)
    return sentencepiece_model_pb2.ModelProto.FromString(model.getvalue()).normalizer_spec


def build_model(special_pieces, pieces, byte_fallback=False):
    model = sentencepiece_model_pb2.ModelProto(normalizer_spec=get_normalizer_spec())
    model.trainer_spec.byte_fallback = byte_fallback
    for piece in special_pieces:
        model.pieces.add(piece=piece, score=0, type=PIECE_TYPES.UNKNOWN if piece == "<unk>" else PIECE_TYPES.CONTROL)
    for byte in range(256 if byte_fallback else 0):
        model.pieces.add(piece=f"<0x{byte:02X}>", score=0, type=PIECE_TYPES.BYTE)
    for index, piece in enumerate(["▁", *pieces, *string.ascii_letters, *string.digits, *".,:!?'>_/"]):
        model.pieces.add(piece=piece, score=-2 - index / 16)
    return model


def write_json(path, values):
    path.write_text(json.dumps(values), "utf-8")


def write_t5(directory, pieces=ENGLISH_PIECES, model_type="t5", **options):
    model = build_model(["<pad>", "</s>", "<unk>"], pieces)
    (directory / "spiece.model").write_bytes(model.SerializeToString())
    write_json(directory / "tokenizer_config.json", {"tokenizer_class": "T5Tokenizer", **options})
    special_ids = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1}
    write_json(directory / "config.json", {"model_type": model_type, "vocab_size": 224, **special_ids})
    return model


def write_mt5(directory):
    write_t5(directory, [*ENGLISH_PIECES, "▁<extra_id_1>", "▁<extra_id_0>"], "mt5", extra_ids=0)


def write_fine_tuned_t5(directory):
    """Only `tokenizer.json`, with added tokens."""
    model = write_t5(directory, clean_up_tokenization_spaces=True)
    (directory / "spiece.model").unlink()
    vocabulary = [[piece.piece, piece.score] for piece in model.pieces]
    vocabulary += [[f"<extra_id_{index}>", 0.0] for index in reversed(range(100))]
    tokens = [(token_id, piece, True) for token_id, (piece, score) in enumerate(vocabulary) if score == 0]
    tokens += [(len(vocabulary), "{", False), (len(vocabulary) + 1, "{{", False), (len(vocabulary) + 2, "<sep>", True)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
    charsmap = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    description = {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": content, "special": is_special, "normalized": not is_special, **flags}
            for token_id, content, is_special in tokens
        ],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap},
        "model": {"type": "Unigram", "unk_id": 2, "vocab": vocabulary},
    }
    write_json(directory / "tokenizer.json", description)


def write_marian(directory, separate_vocabs=False, byte_fallback=False):
    side_pieces = []
    for name, pieces in (("source", ENGLISH_PIECES), ("target", GERMAN_PIECES)):
        model = build_model(["<unk>", "<s>", "</s>"], pieces, byte_fallback)
        (directory / f"{name}.spm").write_bytes(model.SerializeToString())
        # As in OPUS-MT, the vocabulary has another order, and lacks some of the model's pieces.
        side_pieces.append(sorted({piece.piece for piece in model.pieces[3:]} - {"Z"}))
    source_pieces = [">>fra<<", ">>deu<<", *side_pieces[0]]
    if separate_vocabs:
        vocabularies = {
            "vocab.json": ["</s>", "<unk>", "<pad>", *source_pieces],
            "target_vocab.json": ["</s>", "<unk>", "<pad>", *reversed(side_pieces[1])],
        }
    else:
        vocabularies = {"vocab.json": ["</s>", "<unk>", *sorted({*source_pieces, *side_pieces[1]}), "<pad>"]}
    for file_name, pieces in vocabularies.items():
        write_json(directory / file_name, {piece: token_id for token_id, piece in enumerate(pieces)})
    options = {"tokenizer_class": "MarianTokenizer", "separate_vocabs": separate_vocabs}
    write_json(directory / "tokenizer_config.json", options)
    pad_id = vocabularies["vocab.json"].index("<pad>")
    sizes = [len(pieces) for pieces in vocabularies.values()]
    config = {"model_type": "marian", "vocab_size": sizes[0], "decoder_vocab_size": sizes[-1], "eos_token_id": 0}
    config |= {"pad_token_id": pad_id, "decoder_start_token_id": pad_id}
    write_json(directory / "config.json", {**config, "share_encoder_decoder_embeddings": not separate_vocabs})


CHECKPOINT_WRITERS = {
    "t5": write_t5,
    "mt5": write_mt5,
    "fine_tuned_t5": write_fine_tuned_t5,
    "marian": write_marian,
    "marian_separate": functools.partial(write_marian, separate_vocabs=True),
    "marian_bytes": functools.partial(write_marian, byte_fallback=True),
}


def write_checkpoint(name: str, parent_directory: Path) -> Path:
    directory = parent_directory / name
    directory.mkdir(exist_ok=True)
    CHECKPOINT_WRITERS[name](directory)
    return directory


def load_checkpoint_tokenizer(directory: Path, source_prefix: str = ""):
    from keras_align.models.pretrained.tokenizers import load_tokenizer  # recording needs no Keras

    return load_tokenizer(directory, json.loads((directory / "config.json").read_bytes()), source_prefix)
