"""Converting BERT models, checked by reading the GGUF back."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from forge import CallError
from forge.core.vectors import rerank_request
from forge.runtime.convert import Conversion
from forge.runtime.encoder import read_encoder
from forge.runtime.header import has_document_tokens, purpose_of
from forge.runtime.segments import with_documents_respelt

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
TOKENS = [*SPECIAL, "cafe", "##s", "!", "中", "文"]
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MEAN = {"pooling_mode_mean_tokens": True}


def convert(write, architecture, pooling=MEAN, lowercase=True):
    config = SIZES | {"architectures": [architecture], "id2label": {"0": "score"}}
    config |= {"vocab_size": len(TOKENS), "max_position_embeddings": 16}
    vocabulary = {text: number for number, text in enumerate(TOKENS)}
    tokenizer = {
        "model": {"type": "WordPiece", "continuing_subword_prefix": "##", "vocab": vocabulary},
        "normalizer": {"type": "BertNormalizer", "lowercase": lowercase},
        "added_tokens": [{"id": number, "special": True} for number in range(len(SPECIAL))],
    }
    folder = write("config.json", json.dumps(config)).parent
    write("tokenizer.json", json.dumps(tokenizer))
    write("1_Pooling/config.json", json.dumps(pooling))
    shapes, random = read_encoder(config, [], MEAN).tensor_shapes(), np.random.default_rng(0)
    weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    Conversion(folder, "acme/tiny").write(path := folder / "tiny.gguf")
    return path, weights


def pieces_of(text, tokens):
    """The longest match first, as llama.cpp takes them."""
    for word in (f"▁{each}" for each in text.split()):
        while word:
            piece = max((each for each in tokens if word.startswith(each)), key=len)
            word = word.removeprefix(piece)
            yield tokens.index(piece)


def test_an_embedder_says_how_it_pools(write):
    path, _ = convert(write, "BertModel")
    assert (purpose_of(path), has_document_tokens(path)) == ("embed", False)


def test_a_rerankers_document_gets_the_second_token_type(write):
    path, weights = convert(write, "BertForSequenceClassification")
    assert (purpose_of(path), has_document_tokens(path)) == ("rerank", True)
    reader = gguf.GGUFReader(path)
    written = {each.name: each.data for each in reader.tensors}
    [document] = with_documents_respelt(rerank_request("query", ["CAFÉs!\n中文"])).texts
    ids = list(pieces_of(document, reader.fields["tokenizer.ggml.tokens"].contents()))
    words, types = (weights[f"bert.embeddings.{each}_embeddings.weight"] for each in ("word", "token_type"))
    wanted = words[[TOKENS.index(each) for each in ("cafe", "##s", "!", "中", "文", "[SEP]")]] + types[1]
    assert written["token_embd.weight"][ids] + written["token_types.weight"][0] == pytest.approx(
        wanted, abs=0.01
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"pooling": {"pooling_mode_max_tokens": True}}, "pooling"), ({"lowercase": False}, "uncased")],
)
def test_what_llama_cpp_would_get_wrong_is_refused(write, change, cause):
    with pytest.raises(CallError, match=cause):
        convert(write, "BertModel", **change)
