"""A model's `config.json`, and what it becomes in a GGUF. What cannot be carried over raises ValueError."""

import math
from collections.abc import Callable
from typing import Any

import gguf
import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

_LLAMA = "LlamaForCausalLM"
_GRANITE = "GraniteMoeHybridForCausalLM"
_REQUIRED_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "sliding_window": None,
    "quantization_config": None,
    "auto_map": None,
}
# By their names in safetensors. The rows of `input_linear` are the gate's and then the up projection's.
_GRANITE_MLP = {"shared_mlp.input_linear": ("ffn_gate", "ffn_up"), "shared_mlp.output_linear": ("ffn_down",)}


class Rope(Struct, frozen=True):
    rope_theta: float
    rope_type: str
    factor: float = 1
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    original_max_position_embeddings: int = 8192


class Multipliers(Struct, frozen=True):
    attention_multiplier: float = 1
    embedding_multiplier: float = 1
    residual_multiplier: float = 1
    logits_scaling: float = 1


class Architecture(Struct, frozen=True):
    """Llama, or Granite: a Llama with four multipliers, and its feed-forward tensors packed otherwise."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope: Rope
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    granite: Multipliers | None = None

    @property
    def name(self) -> str:
        """As llama.cpp knows it."""
        return "granite" if self.granite else "llama"

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vocab_size(self.vocab_size)
        writer.add_context_length(self.max_position_embeddings)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_block_count(self.num_hidden_layers)
        writer.add_head_count(self.num_attention_heads)
        writer.add_head_count_kv(self.num_key_value_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_layer_norm_rms_eps(self.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_dim)
        writer.add_rope_freq_base(self.rope.rope_theta)
        if self.rope.rope_type == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.rope.factor)
        if self.granite:
            writer.add_attention_scale(self.granite.attention_multiplier)
            writer.add_embedding_scale(self.granite.embedding_multiplier)
            writer.add_residual_scale(self.granite.residual_multiplier)
            writer.add_logit_scale(self.granite.logits_scaling)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the model has, by its name in safetensors."""
        width, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        layer = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "post_attention_layernorm": (width,),
        }
        if self.granite:
            layer["shared_mlp.input_linear"] = (2 * inner, width)
            layer["shared_mlp.output_linear"] = (width, inner)
        else:
            layer["mlp.gate_proj"] = layer["mlp.up_proj"] = (inner, width)
            layer["mlp.down_proj"] = (width, inner)
        shapes = {"model.embed_tokens.weight": (self.vocab_size, width), "model.norm.weight": (width,)}
        for number in range(self.num_hidden_layers):
            shapes |= {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
        if not self.tie_word_embeddings:
            shapes["lm_head.weight"] = (self.vocab_size, width)
        return shapes

    def gguf_names(self) -> dict[str, list[str]]:
        """What each tensor becomes, by its name in safetensors. Several names share its rows equally."""
        known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.num_hidden_layers).mapping
        names = {name: [renamed] for name, (_, renamed) in known.items()}
        for number in range(self.num_hidden_layers):
            for name, parts in _GRANITE_MLP.items():
                names[f"model.layers.{number}.{name}"] = [f"blk.{number}.{part}" for part in parts]
        return {f"{name}.weight": [f"{part}.weight" for part in parts] for name, parts in names.items()}

    def is_unused(self, name: str) -> bool:
        return name.endswith("rotary_emb.inv_freq")

    def arranged_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def arranged(self, name: str, read: Callable[[str], NDArray[Any]]) -> NDArray[Any]:
        """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
        values = read(name)
        if not name.endswith(("q_proj.weight", "k_proj.weight")):
            return values
        halves = values.reshape(-1, 2, self.head_dim // 2, values.shape[1])
        return halves.transpose(0, 2, 1, 3).reshape(values.shape)

    def frequency_divisors(self) -> NDArray[np.float32] | None:
        """Llama 3's scaling: slow rotations are slowed by `factor`, fast ones kept, the rest blended."""
        rope = self.rope
        if rope.rope_type != "llama3":
            return None
        frequencies = rope.rope_theta ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
        turns = rope.original_max_position_embeddings * frequencies / math.tau
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return np.asarray(1 / (kept + (1 - kept) / rope.factor), np.float32)


def read_architecture(config: dict[str, Any]) -> Architecture:
    kinds = config.get("architectures")
    if kinds not in ([_LLAMA], [_GRANITE]):
        raise ValueError(f"its architecture is {kinds}, not {_LLAMA}, {_GRANITE} or a BERT")
    given = {key: value for key, value in config.items() if value is not None}
    given |= _read_granite(given) if kinds == [_GRANITE] else {"granite": None}
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    for key, required in _REQUIRED_VALUES.items():
        if (value := (given | rope).get(key, required)) != required:
            raise ValueError(f"config.json sets {key} to {value}")
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling not in ("default", "linear", "llama3"):
        raise ValueError(f"it uses '{scaling}' rope scaling")
    heads = given["num_attention_heads"]
    implied = {"num_key_value_heads": heads, "head_dim": given["hidden_size"] // heads}
    rope = {"rope_theta": given.get("rope_theta", 10000), **rope, "rope_type": scaling}
    return msgspec.convert(implied | given | {"rope": rope}, Architecture)


def _read_granite(given: dict[str, Any]) -> dict[str, Any]:
    """Where a key is absent, transformers builds Mamba layers, eight experts and no rope."""
    if set(given.get("layer_types", ())) != {"attention"}:
        raise ValueError("not all of its layers are attention")
    if given.get("num_local_experts") != 0:
        raise ValueError("it is a mixture of experts")
    if given.get("position_embedding_type") != "rope":
        raise ValueError("its position embedding is not rope")
    return {"granite": given, "intermediate_size": given["shared_intermediate_size"]}
