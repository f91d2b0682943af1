"""Converts a Llama or Granite safetensors model to a 16-bit GGUF, one tensor at a time."""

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

from forge.runtime.architecture import read_architecture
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
)
_FLOAT_TYPES = (np.float32, np.float16, ml_dtypes.bfloat16)


class Conversion:
    """Making one needs only the `SETTINGS_FILES` in `folder`; `write` also needs the `weight_files`."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        with self._refusing():
            config = self._json("config.json")
            self._architecture = read_architecture(config)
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

    def _read_vocabulary(self, config: dict[str, Any]) -> Vocabulary:
        tokenizer = self._json("tokenizer.json")
        if not tokenizer:
            raise ValueError("it has no tokenizer.json")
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
        for name, shape in shapes.items():
            stored = _stored_type(shape)
            part = (shape[0] // len(names[name]), *shape[1:])
            for renamed in names[name]:
                writer.add_tensor_info(renamed, part, stored, math.prod(part) * stored.itemsize)
        divisors = self._architecture.frequency_divisors()
        if divisors is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, shape in shapes.items():
            for rows in np.split(self._tensor(homes[name], name, shape), len(names[name])):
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
            if name not in shapes and not name.endswith("rotary_emb.inv_freq"):
                raise ValueError(f"its tensor {name} is not part of its architecture")
        return homes

    def _tensor(self, file: Path, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        with safe_open(file, "numpy") as shard:
            values = shard.get_tensor(name)
        if values.dtype not in _FLOAT_TYPES or values.shape != shape:
            raise ValueError(f"{name} is {values.dtype} {values.shape}, where floats {shape} belong")
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours.
            halves = values.reshape(-1, 2, self._architecture.head_dim // 2, shape[1])
            values = halves.transpose(0, 2, 1, 3).reshape(shape)
        with np.errstate(over="ignore"):
            stored: NDArray[Any] = values.astype(_stored_type(shape))
        if not np.isfinite(stored).all():
            raise ValueError(f"{name} has values that do not fit 16-bit floats")
        return stored


def _stored_type(shape: tuple[int, ...]) -> np.dtype[Any]:
    return np.dtype(np.float32 if len(shape) == 1 else np.float16)
