"""Finding or downloading the files of a Hugging Face checkpoint."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_align.errors import UserError

CONFIG_NAME = "config.json"
GENERATION_CONFIG_NAME = "generation_config.json"
_WEIGHTS_NAME = "model.safetensors"
_INDEX_NAME = "model.safetensors.index.json"
_TOKENIZER_NAMES = (
    "added_tokens.json",
    "source.spm",
    "special_tokens_map.json",
    "spiece.model",
    "target.spm",
    "target_vocab.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SHARD_NAME = re.compile(r"\w[\w.-]*\.safetensors")


def read_json_object(path: Path) -> dict[str, Any]:
    """Returns the JSON object in the file `path`. Raises `UserError` for any other content."""
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object. Received: {type(values).__name__}")
    return values


class CheckpointFiles:
    """The files of a checkpoint. Those of a hub name are downloaded when needed, into the hub client's cache.

    Args:
        name_or_directory: A local directory or, if there is none of that name, a model name on the Hugging Face Hub.

    Attributes:
        directory: Holds the configs and the tokenizer's files.
    """

    def __init__(self, name_or_directory: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name_or_directory)
        self.directory = Path(self.name).expanduser()
        self.is_local = self.directory.is_dir()
        if not self.is_local:
            if self.directory.exists() or not _HUB_NAME.fullmatch(self.name):
                raise UserError(
                    "`name_or_directory` must be a directory, or a Hugging Face name such as google-t5/t5-small. "
                    f"Received: name_or_directory={self.name!r}"
                )
            self.directory = self._download([CONFIG_NAME, GENERATION_CONFIG_NAME, _INDEX_NAME, *_TOKENIZER_NAMES])
        if not (self.directory / CONFIG_NAME).is_file():
            raise UserError(f"{self.name} is not a Hugging Face checkpoint: it has no {CONFIG_NAME}.")

    def read_json(self, file_name: str) -> dict[str, Any] | None:
        """Returns the JSON object in the file `file_name`, or `None` if the checkpoint has no such file."""
        path = self.directory / file_name
        return read_json_object(path) if path.is_file() else None

    def fetch_weight_paths(self) -> list[Path]:
        """Returns the safetensors file or its shards, after downloading them if the checkpoint is not local."""
        is_sharded = (self.directory / _INDEX_NAME).is_file() and not (self.directory / _WEIGHTS_NAME).is_file()
        file_names = self._read_shard_names() if is_sharded else [_WEIGHTS_NAME]
        # A snapshot's directory is named after its commit, so the weights belong to the config that was read.
        directory = self.directory if self.is_local else self._download(file_names, revision=self.directory.name)
        missing_names = [name for name in file_names if not (directory / name).is_file()]
        if missing_names and is_sharded:
            raise UserError(f"{self.name} lacks the shards {', '.join(missing_names)}, which {_INDEX_NAME} lists.")
        if missing_names:
            raise UserError(
                f"{self.name} has no {_WEIGHTS_NAME}. A pytorch_model.bin is a pickle, which can run code, and is "
                "never read. If you trust it, convert it with transformers and import the result: "
                f"`AutoModelForSeq2SeqLM.from_pretrained({self.name!r}).save_pretrained('converted')`, then copy the "
                "tokenizer's files into that directory."
            )
        return [directory / name for name in file_names]

    def _read_shard_names(self) -> list[str]:
        weight_map = (self.read_json(_INDEX_NAME) or {}).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise UserError(f"{self.directory / _INDEX_NAME} must have a `weight_map` from weight names to shards.")
        for shard_name in weight_map.values():
            if not isinstance(shard_name, str) or not _SHARD_NAME.fullmatch(shard_name):
                raise UserError(
                    f"Each shard in {_INDEX_NAME} must be the name of a .safetensors file in the checkpoint's own "
                    f"directory. Received: {shard_name!r}"
                )
        return sorted(set(weight_map.values()))

    def _download(self, file_names: Sequence[str], revision: str | None = None) -> Path:
        import huggingface_hub

        try:
            return Path(huggingface_hub.snapshot_download(self.name, revision=revision, allow_patterns=[*file_names]))
        except (OSError, huggingface_hub.errors.HFValidationError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"{self.name} is not a directory, and downloading it failed: {cause}") from error
