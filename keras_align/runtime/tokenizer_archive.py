"""The file format of an imported tokenizer: a ZIP archive of SentencePiece models and their id maps."""

import dataclasses
import io
import json
import zipfile
from typing import Self

ARCHIVE_SIGNATURE = b"PK\x03\x04"  # a SentencePiece model starts with a protobuf tag, never with these bytes
_CONFIG_NAME = "config.json"
_SIDES = ("source", "target")


@dataclasses.dataclass(frozen=True)
class VocabularySpec:
    """The vocabulary of the source or of the target.

    Attributes:
        model: The serialized SentencePiece model that segments text. Its own ids are not used.
        ids: The token id of each piece. Any other piece has the id of `unknown_token`.
        size: The row count of the embedding, which may include ids that no piece has.
        unknown_token: A key of `ids`.
        literal_tokens: Keys of `ids` that are matched in the text before it is segmented.
        special_tokens: Keys of `ids` that decoding omits.
    """

    model: bytes
    ids: dict[str, int]
    size: int
    unknown_token: str
    literal_tokens: list[str]
    special_tokens: list[str]


@dataclasses.dataclass(frozen=True)
class TokenizerArchive:
    """Everything that defines an imported tokenizer.

    Attributes:
        source: The source vocabulary.
        target: The target vocabulary.
        pad_id: The padding id of both vocabularies.
        start_id: The decoder's first input, which may equal `pad_id`.
        end_id: The EOS id of both vocabularies.
        source_prefix: Text that precedes each source sentence. It is empty or ends with whitespace.
        has_language_codes: Whether a leading code such as `>>fra<<` is one token.
        space_characters: Characters that are replaced with a space before segmentation.
        strips_spaces: Whether decoding removes all whitespace at both ends, or only the first piece's leading space.
        joins_punctuation: Whether decoding removes the space before punctuation and English contractions.
    """

    source: VocabularySpec
    target: VocabularySpec
    pad_id: int
    start_id: int
    end_id: int
    source_prefix: str = ""
    has_language_codes: bool = False
    space_characters: str = ""
    strips_spaces: bool = False
    joins_punctuation: bool = False

    def to_bytes(self) -> bytes:
        """Returns the archive. Equal values give equal bytes on every platform, since exports are named by hash."""
        config = dict(vars(self))
        members: dict[bytes, str] = {}
        for side in _SIDES:
            config[side] = dict(vars(config[side]))
            for key, content, suffix in (
                ("model", config[side]["model"], "spm"),
                ("ids", json.dumps(config[side]["ids"], ensure_ascii=False).encode(), "json"),
            ):
                # Content that both sides share is stored once, under the source's name.
                config[side][key] = members.setdefault(content, f"{side}.{suffix}")
        members[json.dumps(config, indent=1).encode()] = _CONFIG_NAME
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for content, name in members.items():
                member = zipfile.ZipInfo(name)
                member.create_system = 3  # Unix; the default depends on the platform
                member.external_attr = 0o644 << 16
                archive.writestr(member, content)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parses the result of `to_bytes`. Raises `RuntimeError` for other `data`, as SentencePiece does."""
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                    raise ValueError("its members must not be compressed")
                config = json.loads(archive.read(_CONFIG_NAME))
                for side in _SIDES:
                    model = archive.read(config[side]["model"])
                    ids = json.loads(archive.read(config[side]["ids"]))
                    config[side] = VocabularySpec(**config[side] | {"model": model, "ids": ids})
            return cls(**config)
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise RuntimeError(f"Invalid tokenizer archive: {error}") from error
