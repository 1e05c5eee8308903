"""Text to ids and back, the same in the front and in a worker, without importing Transformers."""

from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from omni_core.errors import ConfigError
from omni_models.text.byte_pairs import no_tokenizer, read_byte_pairs, read_tokenizer_config


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = _read(folder)
        # A file saved after training can hold these settings, which would cut a prompt in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.special: dict[int, str] = {id: token.content for id, token in added.items() if token.special}

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Unlike `encode`, this lets other threads run.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def _read(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists() and (folder / "tokenizer_config.json").exists():
        config = read_tokenizer_config(folder)
        if config.tokenizer_class.startswith("Qwen2Tokenizer"):
            tokenizer = read_byte_pairs(folder)
            for id, token in sorted(config.added_tokens_decoder.items()):
                tokenizer.add_tokens([AddedToken(token.content, special=token.special, normalized=False)])
                if tokenizer.token_to_id(token.content) != id:
                    raise no_tokenizer(folder, f"{token.content} does not get the id {id}")
            return tokenizer
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise ConfigError(f"Cannot read {path}: {error}. Use a checkpoint that has this file.") from error
