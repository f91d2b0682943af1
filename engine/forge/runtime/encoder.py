"""A BERT model that embeds or reranks, for a GGUF. What cannot be carried over raises ValueError."""

from collections.abc import Callable
from typing import Any

import gguf
import msgspec
import numpy as np
from gguf import PoolingType, TokenType
from msgspec import Struct
from numpy.typing import NDArray

from forge.runtime.segments import HEADER_KEY, SEPARATOR, respelt

_EMBEDDER = "BertModel"
_RERANKER = "BertForSequenceClassification"
MODULES_FILE = "modules.json"
POOLING_FILE = "1_Pooling/config.json"
_WORDS, _TYPES = (f"bert.embeddings.{name}_embeddings.weight" for name in ("word", "token_type"))
"""A reranker's. forge.runtime.segments says why they are changed."""
_REQUIRED_VALUES = {"hidden_act": "gelu", "position_embedding_type": "absolute", "auto_map": None}
_POOLINGS = {"mean_tokens": PoolingType.MEAN, "mean": PoolingType.MEAN}
_POOLINGS |= {"cls_token": PoolingType.CLS, "cls": PoolingType.CLS}

_Tensors = dict[str, tuple[str, tuple[int, ...]]]
"""By the name in safetensors: the name in a GGUF, and the shape."""


class Encoder(Struct, frozen=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    pooling: PoolingType
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12

    @property
    def name(self) -> str:
        return "bert"

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(self.max_position_embeddings)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_block_count(self.num_hidden_layers)
        writer.add_head_count(self.num_attention_heads)
        writer.add_layer_norm_eps(self.layer_norm_eps)
        writer.add_causal_attention(False)
        writer.add_pooling_type(self.pooling)
        writer.add_token_type_count(self.type_vocab_size)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (_, shape) in self._tensors().items()}

    def gguf_names(self) -> dict[str, list[str]]:
        return {name: [renamed] for name, (renamed, _) in self._tensors().items()}

    def is_unused(self, name: str) -> bool:
        return name.endswith("position_ids") or name.startswith("pooler.")

    def arranged_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (2 * shape[0], *shape[1:]) if name == _WORDS else shape

    def arranged(self, name: str, read: Callable[[str], NDArray[Any]]) -> NDArray[Any]:
        if name == _WORDS:
            words, types = (read(each).astype(np.float32) for each in (_WORDS, _TYPES))
            return np.concatenate([words, words + (types[1] - types[0])])
        # With equal rows, a llama.cpp that learns of token types will give the same scores.
        return read(name)[[0] * self.type_vocab_size] if name == _TYPES else read(name)

    def frequency_divisors(self) -> None:
        return None

    def _tensors(self) -> _Tensors:
        width, inner = self.hidden_size, self.intermediate_size
        square, row = (width, width), (width,)
        layer: _Tensors = {
            "attention.self.query": ("attn_q", square),
            "attention.self.key": ("attn_k", square),
            "attention.self.value": ("attn_v", square),
            "attention.output.dense": ("attn_output", square),
            "attention.output.LayerNorm": ("attn_output_norm", row),
            "intermediate.dense": ("ffn_up", (inner, width)),
            "output.dense": ("ffn_down", (width, inner)),
            "output.LayerNorm": ("layer_output_norm", row),
        }
        biased: _Tensors = {"embeddings.LayerNorm": ("token_embd_norm", row)}
        for number in range(self.num_hidden_layers):
            for name, (renamed, shape) in layer.items():
                biased[f"encoder.layer.{number}.{name}"] = f"blk.{number}.{renamed}", shape
        prefix = ""
        if self.pooling is PoolingType.RANK:
            prefix = "bert."
            biased = {prefix + name: each for name, each in biased.items()}
            biased |= {"bert.pooler.dense": ("cls", square), "classifier": ("cls.output", (1, width))}
        tensors: _Tensors = {
            f"{prefix}embeddings.{name}_embeddings.weight": (f"{renamed}.weight", (rows, width))
            for name, renamed, rows in (
                ("word", "token_embd", self.vocab_size),
                ("position", "position_embd", self.max_position_embeddings),
                ("token_type", "token_types", self.type_vocab_size),
            )
        }
        for name, (renamed, shape) in biased.items():
            tensors[f"{name}.weight"] = f"{renamed}.weight", shape
            tensors[f"{name}.bias"] = f"{renamed}.bias", shape[:1]
        return tensors


def is_reranker(config: dict[str, Any]) -> bool:
    return config.get("architectures") == [_RERANKER]


def is_encoder(config: dict[str, Any]) -> bool:
    return config.get("architectures") in ([_EMBEDDER], [_RERANKER])


def read_encoder(config: dict[str, Any], modules: list[dict[str, Any]], pooling: dict[str, Any]) -> Encoder:
    """`modules` and `pooling` are the files of sentence-transformers."""
    for key, required in _REQUIRED_VALUES.items():
        if (value := config.get(key, required)) != required:
            raise ValueError(f"config.json sets {key} to {value}")
    if config["architectures"] == [_EMBEDDER]:
        return msgspec.convert(config | {"pooling": _read_pooling(modules, pooling)}, Encoder)
    if len(config.get("id2label", ())) != 1:
        raise ValueError("it is a classifier with several labels, where a reranker gives one score")
    if config.get("type_vocab_size", 2) < 2:
        raise ValueError("it has no token type for documents")
    return msgspec.convert(config | {"pooling": PoolingType.RANK}, Encoder)


def _read_pooling(modules: list[dict[str, Any]], pooling: dict[str, Any]) -> PoolingType:
    for module in modules:
        if (kind := module["type"].rpartition(".")[2]) not in ("Transformer", "Pooling", "Normalize"):
            raise ValueError(f"it passes its vectors through a {kind} module")
    modes = [
        str(value) if key == "pooling_mode" else key.removeprefix("pooling_mode_")
        for key, value in pooling.items()
        if key.startswith("pooling_mode") and value
    ]
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise ValueError(f"it has no {POOLING_FILE} that asks for mean or CLS pooling")
    return _POOLINGS[modes[0]]


class WordPieces:
    """The tokenizer of an uncased BERT, which is the one that every llama.cpp has."""

    def __init__(self, tokenizer: dict[str, Any], size: int, *, reranks: bool) -> None:
        self._reranks = reranks
        model, normalizer = tokenizer["model"], tokenizer.get("normalizer") or {}
        if (
            (model.get("type"), model.get("continuing_subword_prefix")) != ("WordPiece", "##")
            or (normalizer.get("type"), normalizer.get("lowercase")) != ("BertNormalizer", True)
            or normalizer.get("strip_accents") is False
        ):
            raise ValueError("its tokenizer is not of the uncased BERT kind")
        ids: dict[str, int] = model["vocab"]
        added = {token["id"] for token in tokenizer.get("added_tokens", ()) if token["special"]}
        if max(ids.values()) >= size:
            raise ValueError(f"its tokenizer has more tokens than the model's {size}")
        self._tokens = [(f"[PAD{number}]", TokenType.UNUSED) for number in range(size)]
        copies = [(f"[PAD{size + number}]", TokenType.UNUSED) for number in range(size)]
        for text, number in ids.items():
            # llama.cpp marks the pieces that start a word, where BERT marks those that do not.
            start, letters = ("", text[2:]) if text.startswith("##") else ("▁", text)
            piece, copies[number] = start + letters, (start + respelt(letters), TokenType.NORMAL)
            self._tokens[number] = (text, TokenType.CONTROL) if number in added else (piece, TokenType.NORMAL)
        self._tokens += copies if reranks else []
        names = {"bos": "[CLS]", "eos": SEPARATOR, "sep": SEPARATOR, "unk": "[UNK]", "pad": "[PAD]"}
        self._special_ids = {kind: ids[text] for kind, text in names.items()}

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("bert")
        writer.add_tokenizer_pre("default")
        writer.add_token_list([text for text, _ in self._tokens])
        writer.add_token_types([kind for _, kind in self._tokens])
        for kind, number in self._special_ids.items():
            getattr(writer, f"add_{kind}_token_id")(number)
        # llama.cpp then writes a pair as [CLS] query [SEP] document. The document brings its own [SEP].
        writer.add_add_bos_token(True)
        writer.add_add_eos_token(not self._reranks)
        writer.add_add_sep_token(True)
        if self._reranks:
            writer.add_bool(HEADER_KEY, True)
