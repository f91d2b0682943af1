"""Downloading and converting, against a fake Hugging Face and tiny models run by real llama.cpp."""

import asyncio
import json

import aiohttp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from gguf.vocab import bytes_to_unicode

from forge.core.errors import CallError, ErrorCode
from forge.core.settings import RuntimeSpec
from forge.runtime import EmbeddedServer
from forge.runtime.convert import Conversion
from forge.runtime.pull import ensure_model
from forge.runtime.reference import HubReference, choose_model

WIDTH, INNER, HEADS, KV_HEADS, HEAD, VOCAB = 64, 96, 4, 2, 32, 264
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GRANITE = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "layer_types": ["attention"],
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "intermediate_size": 8,  # The experts', of which there are none.
    "shared_intermediate_size": INNER,
    "tie_word_embeddings": True,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "logits_scaling": 2,
}


def tiny_tensors(tied=False):
    shapes = {
        "model.embed_tokens": (VOCAB, WIDTH),
        "model.norm": (WIDTH,),
        "model.layers.0.input_layernorm": (WIDTH,),
        "model.layers.0.self_attn.q_proj": (HEADS * HEAD, WIDTH),
        "model.layers.0.self_attn.k_proj": (KV_HEADS * HEAD, WIDTH),
        "model.layers.0.self_attn.v_proj": (KV_HEADS * HEAD, WIDTH),
        "model.layers.0.self_attn.o_proj": (WIDTH, HEADS * HEAD),
        "model.layers.0.post_attention_layernorm": (WIDTH,),
        "model.layers.0.mlp.gate_proj": (INNER, WIDTH),
        "model.layers.0.mlp.up_proj": (INNER, WIDTH),
        "model.layers.0.mlp.down_proj": (WIDTH, INNER),
    } | ({} if tied else {"lm_head": (VOCAB, WIDTH)})
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.normal(len(shape) == 1, 0.2, shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }


def tiny_repo(tensors=None, tokenizer=(), settings=(), **config):
    """A one-layer Llama in two shards, whose first 256 tokens are the bytes."""
    tensors = tensors or tiny_tensors()
    shards = {name: f"part{number % 2}.safetensors" for number, name in enumerate(tensors)}
    vocab = {text: byte for byte, text in bytes_to_unicode().items()} | {"zz": 256}
    documents = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": VOCAB,
            "hidden_size": WIDTH,
            "intermediate_size": INNER,
            "num_hidden_layers": 1,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD,
            "max_position_embeddings": 256,
            "rope_theta": 500,
            **config,
        },
        "tokenizer.json": {
            "model": {"type": "BPE", "vocab": vocab, "merges": [["z", "z"]]},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
            "added_tokens": [{"id": 257, "content": "<|end|>", "special": True}],
            **dict(tokenizer),
        },
        "tokenizer_config.json": {
            "eos_token": {"content": "<|end|>"},
            "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
            **dict(settings),
        },
        "model.safetensors.index.json": {"weight_map": shards},
    }
    return {name: json.dumps(document).encode() for name, document in documents.items()} | {
        file: safetensors.numpy.save({name: tensors[name] for name in tensors if shards[name] == file})
        for file in set(shards.values())
    }


def convert(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    Conversion(folder, "acme/tiny").write(folder / "tiny.gguf")
    return folder / "tiny.gguf"


def rotation_speeds(scaling):
    speeds = 500.0 ** (-np.arange(0, HEAD, 2) / HEAD)
    if scaling is LLAMA3_ROPE:
        blend = np.clip((64 / (2 * np.pi / speeds) - 1) / (4 - 1), 0, 1)
        return blend * speeds + (1 - blend) * speeds / 8
    return speeds / scaling["factor"] if scaling else speeds


def expected_logprobs(tensors, tokens, scaling=None, attention=HEAD**-0.5, embedding=1, residual=1, logits=1):
    """The next token's log-probabilities, worked out from the safetensors layout."""
    weight = {name.split(".")[-2]: values.astype(float) for name, values in tensors.items()}
    angles = np.outer(np.arange(len(tokens)), rotation_speeds(scaling))[:, None]

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight[name]

    def heads(x, name):
        split = (x @ weight[name].T).reshape(len(tokens), -1, HEAD)
        return split.repeat(HEADS // split.shape[1], axis=1)

    def rotate(x):
        turned = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    def log_softmax(x):
        return x - np.log(np.exp(x).sum(-1, keepdims=True))

    state = embedding * weight["embed_tokens"][tokens]
    x = norm(state, "input_layernorm")
    scores = np.einsum("hd,thd->ht", rotate(heads(x, "q_proj"))[-1], rotate(heads(x, "k_proj")))
    attended = np.einsum("ht,thd->hd", np.exp(log_softmax(scores * attention)), heads(x, "v_proj"))
    state = state[-1] + residual * weight["o_proj"] @ attended.ravel()
    x = norm(state, "post_attention_layernorm")
    gate = weight["gate_proj"] @ x
    state += residual * weight["down_proj"] @ (gate / (1 + np.exp(-gate)) * (weight["up_proj"] @ x))
    return log_softmax(weight.get("lm_head", weight["embed_tokens"]) @ norm(state, "norm") / logits)


def post(model, path, *bodies):
    """Each body's reply from a real server, which must refuse the same request without its key."""

    async def main():
        server = EmbeddedServer(RuntimeSpec(str(model)))
        try:
            address = await server.start()
            url, key = address.url + path, {"Authorization": f"Bearer {address.api_key}"}
            async with aiohttp.ClientSession(headers={"Connection": "close"}) as http:
                assert (await http.post(url, json=bodies[0])).status == 401
                return [await (await http.post(url, json=body, headers=key)).json() for body in bodies]
        finally:
            await server.stop()

    return asyncio.run(main())


def weights(model="hf:acme/tiny"):
    return EmbeddedServer(RuntimeSpec(model)).weights()


def assert_predicts(model, tensors, **settings):
    prompt = "The quick brown fox jumps over the idle dog, twice over."
    request = {"prompt": prompt, "n_predict": 1, "n_probs": 20, "grammar": "root ::= [a-y]"}
    [reply] = post(model, "/completion", request)
    top = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
    expected = expected_logprobs(tensors, list(prompt.encode()), **settings)
    assert len(top) == 20
    assert list(top.values()) == pytest.approx(expected[list(top)], abs=0.05)


@pytest.mark.parametrize(
    ("tied", "scaling"), [(True, None), (False, {"type": "linear", "factor": 4.0}), (False, LLAMA3_ROPE)]
)
def test_a_converted_model_predicts_what_its_safetensors_do(tmp_path, tied, scaling):
    tensors = tiny_tensors(tied)
    model = convert(tmp_path, tiny_repo(tensors, tie_word_embeddings=tied, rope_scaling=scaling))
    assert_predicts(model, tensors, scaling=scaling)


def test_a_converted_granite_predicts_what_its_safetensors_do(tmp_path):
    tensors = tiny_tensors(tied=True)
    packed = dict(tensors)
    gate, up, down = (packed.pop(f"model.layers.0.mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
    packed["model.layers.0.shared_mlp.input_linear.weight"] = np.concatenate([gate, up])
    packed["model.layers.0.shared_mlp.output_linear.weight"] = down
    model = convert(tmp_path, tiny_repo(packed, **GRANITE))
    assert_predicts(model, tensors, attention=0.1, embedding=3, residual=0.6, logits=2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["Qwen2ForCausalLM"]}, "Qwen2ForCausalLM"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "'yarn' rope scaling"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' rope scaling"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        (GRANITE | {"layer_types": ["attention", "mamba"]}, "layers are attention"),
        (GRANITE | {"num_local_experts": 64}, "mixture of experts"),
        (GRANITE | {"position_embedding_type": "nope"}, "not rope"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"intermediate_size": 32}, "gate_proj"),
        ({"tokenizer": {"pre_tokenizer": {"type": "Metaspace"}}}, "tokenizer"),
        ({"tokenizer": {"normalizer": {"type": "NFC"}}}, "tokenizer"),
        ({"settings": {"chat_template": None}}, "chat template"),
        ({"tensors": tiny_tensors(tied=True)}, "lack 'lm_head.weight'"),
        ({"tensors": tiny_tensors() | {"model.extra": np.ones(2)}}, "model.extra"),
        ({"tensors": tiny_tensors() | {"lm_head.weight": np.full((VOCAB, WIDTH), 1e6, "f")}}, "16-bit"),
    ],
)
def test_what_cannot_be_converted_faithfully_is_refused(tmp_path, changes, cause):
    with pytest.raises(CallError, match=f"MODEL_NOT_FOUND: .*{cause}"):
        convert(tmp_path, tiny_repo(**changes))
    assert not list(tmp_path.glob("tiny.*"))


def test_llama_cpp_refusing_a_cut_file_is_a_permanent_fault(tmp_path):
    model = convert(tmp_path, tiny_repo())
    model.write_bytes(model.read_bytes()[:-5000])
    with pytest.raises(CallError, match=r"MODEL_NOT_FOUND: .*corrupted or incomplete"):
        post(model, "/completion", {})


@pytest.mark.parametrize(
    ("listing", "chosen"),
    [
        (["m-Q8_0.gguf", "m-Q4_K_M.gguf", "m-Q2_K.gguf", "mmproj-Q4_K_M.gguf"], "m-Q4_K_M.gguf"),
        (["m-bf16.gguf", "m.q8_0.gguf", "m-Q4_0_4_4.gguf"], "m.q8_0.gguf"),
        (["Q4_K_M/m-00002-of-00002.gguf", "m-f16.gguf"], "Q4_K_M/m-00001-of-00002.gguf"),
        (["odd.gguf"], "odd.gguf"),
        (["mmproj-f16.gguf", "model.safetensors"], None),
    ],
)
def test_a_sensible_file_is_chosen(listing, chosen):
    assert choose_model(HubReference("acme/tiny", None), listing) == chosen


def test_a_split_model_and_its_projector_are_downloaded_once(hub, caplog):
    caplog.set_level("INFO", "forge")
    wanted = ["q/m-Q4_K_M-00001-of-00002.gguf", "q/m-Q4_K_M-00002-of-00002.gguf", "mmproj-F16.gguf"]
    hub.files = {name: name.encode() for name in [*wanted, "m-Q8_0.gguf", "mmproj-F32.gguf"]}
    assert weights() is None
    model = asyncio.run(ensure_model("hf:acme/tiny"))
    assert [file.read_text() for file in model.files] == wanted
    assert f"Downloading acme/tiny/{wanted[0]}" in caplog.text
    hub.requests.clear()
    assert asyncio.run(ensure_model("hf:acme/tiny")) == model
    assert weights()
    assert not hub.requests


def test_two_runs_convert_once_and_converting_again_keeps_the_weights(hub, caplog):
    caplog.set_level("INFO", "forge")

    async def both():
        return await asyncio.gather(ensure_model("hf:acme/tiny"), ensure_model("hf:acme/tiny"))

    hub.files = tiny_repo()
    [model] = set(asyncio.run(both()))
    assert caplog.text.count("Converting") == 1
    before = weights()
    model.path.unlink()
    asyncio.run(ensure_model("hf:acme/tiny"))
    assert before and weights() == before


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files = tiny_repo(architectures=["Gemma3ForCausalLM"])
    with pytest.raises(CallError, match=r"MODEL_NOT_FOUND: .*Gemma3"):
        asyncio.run(ensure_model("hf:acme/tiny"))
    assert not [path for _, path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("model", "status", "code", "cause"),
    [
        ("hf:acme/other", None, ErrorCode.MODEL_NOT_FOUND, "has no hf:acme/other"),
        ("hf:acme/tiny/m-Q8.gguf", None, ErrorCode.MODEL_NOT_FOUND, "Did you mean 'm-Q8_0.gguf'"),
        ("hf:acme/tiny", 503, ErrorCode.TRANSPORT, "503"),
    ],
)
def test_a_failed_download_names_its_cause(hub, model, status, code, cause):
    hub.files, hub.status = {"m-Q8_0.gguf": b"GGUF"}, status
    with pytest.raises(CallError, match=cause) as caught:
        asyncio.run(ensure_model(model))
    assert caught.value.code == code


def test_a_stalled_download_can_be_stopped_and_the_next_one_tidies_up(hub, tmp_path):
    async def interrupted():
        server = EmbeddedServer(RuntimeSpec("hf:acme/tiny"))
        waiter = asyncio.create_task(server.start())
        assert await asyncio.to_thread(hub.sending.wait, 60)
        waiter.cancel()
        await server.stop()

    hub.files = {"m.gguf": b"whole"}
    hub.may_send.clear()
    asyncio.run(interrupted())
    assert weights() is None
    assert list(tmp_path.rglob("*.incomplete"))
    hub.may_send.set()
    assert asyncio.run(ensure_model("hf:acme/tiny")).path.read_bytes() == b"whole"
    assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.real
def test_the_real_model_answers_in_prose_and_to_a_schema():
    question = {"role": "user", "content": "What is the capital of France?"}
    ask = {"messages": [question], "temperature": 0, "max_tokens": 60}
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object", **schema}}}
    model = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    prose, shaped = post(model, "/v1/chat/completions", ask, ask | {"response_format": shape})
    assert prose["model"] == "SmolLM2-135M-Instruct"
    assert prose["choices"][0]["finish_reason"] == "stop"
    assert "Paris" in prose["choices"][0]["message"]["content"]
    answer = json.loads(shaped["choices"][0]["message"]["content"])
    assert list(answer) == ["city"]
    assert "Paris" in answer["city"]
