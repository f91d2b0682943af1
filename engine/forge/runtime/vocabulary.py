"""A model's tokenizer and chat template, for a GGUF. What cannot be carried over raises ValueError."""

from typing import Any

import gguf
from gguf import TokenType

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_LLAMA3_SPLIT = {
    "type": "Split",
    "pattern": {"Regex": _LLAMA3_WORDS},
    "behavior": "Isolated",
    "invert": False,
}
# A GGUF names one of llama.cpp's built-in ways to split text, so the rules must match one exactly.
_SPLITTERS: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "llama-bpe": [_LLAMA3_SPLIT, _BYTES | {"use_regex": False}],
    "dbrx": [_LLAMA3_SPLIT | {"behavior": "Removed", "invert": True}, _BYTES | {"use_regex": False}],
}
_END_KINDS = ("eos", "eot", "eom")


class Vocabulary:
    def __init__(
        self, tokenizer: dict[str, Any], settings: dict[str, Any], size: int, end_ids: list[int]
    ) -> None:
        """`tokenizer` is tokenizer.json and `settings` is tokenizer_config.json."""
        self._splitter = _identify(tokenizer)
        self._tokens = _token_table(tokenizer, size)
        merges = tokenizer["model"]["merges"]
        self._merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
        self._template = settings.get("chat_template")
        if not self._template:
            raise ValueError("it has no chat template, so it is probably not an instruction-tuned model")
        ids = {text: number for number, (text, _) in enumerate(self._tokens)}
        self._special_ids = {
            kind: ids[token["content"] if isinstance(token, dict) else token]
            for kind in ("bos", "eos", "unk", "pad")
            if (token := settings.get(f"{kind}_token"))
        }
        if "eos" in self._special_ids:
            end_ids = [self._special_ids["eos"], *end_ids]
        ends = list(dict.fromkeys(end_ids))
        if not 0 < len(ends) <= len(_END_KINDS):
            raise ValueError(f"it has {len(ends)} end-of-reply tokens, and a GGUF takes one to three")
        self._special_ids |= dict(zip(_END_KINDS, ends, strict=False))

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._splitter)
        writer.add_token_list([text for text, _ in self._tokens])
        writer.add_token_types([kind for _, kind in self._tokens])
        writer.add_token_merges(self._merges)
        for kind, number in self._special_ids.items():
            getattr(writer, f"add_{kind}_token_id")(number)
        # As in transformers, the chat template alone decides which special tokens a prompt has.
        writer.add_add_bos_token(False)
        writer.add_add_eos_token(False)
        assert self._template
        writer.add_chat_template(self._template)


def _identify(tokenizer: dict[str, Any]) -> str:
    model, splitter = tokenizer["model"], tokenizer.get("pre_tokenizer") or {}
    rules = [
        {key: value for key, value in rule.items() if key != "trim_offsets"}
        for rule in splitter.get("pretokenizers", [splitter])
    ]
    name = next((name for name, known in _SPLITTERS.items() if rules == known), None)
    variations = ("byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix")
    added = tokenizer.get("added_tokens", ())
    if (
        name is None
        or model.get("type") != "BPE"
        or tokenizer.get("normalizer")
        or any(map(model.get, variations))
        or bool(model.get("ignore_merges")) != (name == "llama-bpe")
        or any(token.get(flag) for token in added for flag in ("lstrip", "rstrip", "single_word"))
    ):
        raise ValueError("its tokenizer is not of the Granite 4, SmolLM, Llama 3 or GPT-2 kind")
    return name


def _token_table(tokenizer: dict[str, Any], size: int) -> list[tuple[str, TokenType]]:
    tokens = {number: (text, TokenType.NORMAL) for text, number in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens", ()):
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    if max(tokens) >= size:
        raise ValueError(f"its tokenizer has more tokens than the model's {size}")
    return [tokens.get(number) or (f"[PAD{number}]", TokenType.UNUSED) for number in range(size)]
