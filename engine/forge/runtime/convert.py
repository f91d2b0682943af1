"""Converts a Llama, Granite or BERT safetensors model to a 16-bit GGUF, one tensor at a time."""

import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from forge.runtime.architecture import Architecture, read_architecture
from forge.runtime.encoder import (
    MODULES_FILE,
    POOLING_FILE,
    Encoder,
    WordPieces,
    is_encoder,
    is_reranker,
    read_encoder,
)
from forge.runtime.faults import unusable
from forge.runtime.vocabulary import Vocabulary

_INDEX = "model.safetensors.index.json"
_TEMPLATE = "chat_template.jinja"
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    _TEMPLATE,
    _INDEX,
    MODULES_FILE,
    POOLING_FILE,
)
_FLOAT_TYPES = (np.float32, np.float16, ml_dtypes.bfloat16)
_ADDED_TO_ACTIVATIONS = ("position_embeddings.weight", "token_type_embeddings.weight")
"""llama.cpp wants these in 32 bits, as it does biases."""


class Conversion:
    """Making one needs only the `SETTINGS_FILES` in `folder`; `write` also needs the `weight_files`."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        with self._refusing():
            config = self._json("config.json")
            self._architecture = self._read_architecture(config)
            self._vocabulary = self._read_vocabulary(config)
            shards = self._json(_INDEX).get("weight_map", {}).values()
            self.weight_files: list[str] = sorted(set(shards)) or ["model.safetensors"]

    def write(self, target: Path) -> None:
        """Put the GGUF in place whole or not at all. The caller keeps other writers away."""
        partial = target.with_suffix(".partial")
        try:
            with self._refusing(), closing(gguf.GGUFWriter(partial, self._architecture.name)) as writer:
                writer.add_name(self._name)
                writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
                self._architecture.add_to(writer)
                self._vocabulary.add_to(writer)
                self._write_tensors(writer)
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError, msgspec.MsgspecError, SafetensorError) as error:
            cause = f"its files lack {error}" if isinstance(error, KeyError) else error
            advice = "Name a repository that has this model as GGUF."
            raise unusable(f"{self._name} cannot be converted: {cause}. {advice}") from error

    def _json(self, file: str) -> dict[str, Any]:
        path = self._folder / file
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any]) if path.exists() else {}

    def _read_architecture(self, config: dict[str, Any]) -> Architecture | Encoder:
        if not is_encoder(config):
            return read_architecture(config)
        listing = self._folder / MODULES_FILE
        modules = listing.read_bytes() if listing.exists() else b"[]"
        return read_encoder(
            config, msgspec.json.decode(modules, type=list[dict[str, Any]]), self._json(POOLING_FILE)
        )

    def _read_vocabulary(self, config: dict[str, Any]) -> Vocabulary | WordPieces:
        tokenizer = self._json("tokenizer.json")
        if not tokenizer:
            raise ValueError("it has no tokenizer.json")
        if is_encoder(config):
            return WordPieces(tokenizer, self._architecture.vocab_size, reranks=is_reranker(config))
        settings = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        if (template := self._folder / _TEMPLATE).exists():
            settings["chat_template"] = template.read_text(encoding="utf-8")
        ends = (config | self._json("generation_config.json")).get("eos_token_id")
        end_ids = [ends] if isinstance(ends, int) else ends or []
        return Vocabulary(tokenizer, settings, self._architecture.vocab_size, end_ids)

    def _write_tensors(self, writer: gguf.GGUFWriter) -> None:
        shapes = self._architecture.tensor_shapes()
        homes = self._locate_tensors(shapes)
        names = self._architecture.gguf_names()
        for name in shapes:
            shape = self._architecture.arranged_shape(name, shapes[name])
            stored = _stored_type(name, shape)
            part = (shape[0] // len(names[name]), *shape[1:])
            for renamed in names[name]:
                writer.add_tensor_info(renamed, part, stored, math.prod(part) * stored.itemsize)
        divisors = self._architecture.frequency_divisors()
        if divisors is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in shapes:
            values = self._architecture.arranged(
                name, lambda each: self._tensor(homes[each], each, shapes[each])
            )
            for rows in np.split(_narrowed(name, values), len(names[name])):
                writer.write_tensor_data(rows)
        if divisors is not None:
            writer.write_tensor_data(divisors)

    def _locate_tensors(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Path]:
        homes: dict[str, Path] = {}
        for file in self.weight_files:
            with safe_open(self._folder / file, "numpy") as shard:
                homes |= dict.fromkeys(shard.keys(), self._folder / file)
        if "lm_head.weight" in homes:
            # A tied model may be saved with its output layer. If that differs, it is the one to use.
            shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
        for name in homes:
            if name not in shapes and not self._architecture.is_unused(name):
                raise ValueError(f"its tensor {name} is not part of its architecture")
        return homes

    def _tensor(self, file: Path, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        with safe_open(file, "numpy") as shard:
            values: NDArray[Any] = shard.get_tensor(name)
        if values.dtype not in _FLOAT_TYPES or values.shape != shape:
            raise ValueError(f"{name} is {values.dtype} {values.shape}, where floats {shape} belong")
        return values


def _narrowed(name: str, values: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        stored: NDArray[Any] = values.astype(_stored_type(name, values.shape))
    if not np.isfinite(stored).all():
        raise ValueError(f"{name} has values that do not fit 16-bit floats")
    return stored


def _stored_type(name: str, shape: tuple[int, ...]) -> np.dtype[Any]:
    return np.dtype(np.float32 if len(shape) == 1 or name.endswith(_ADDED_TO_ACTIVATIONS) else np.float16)
