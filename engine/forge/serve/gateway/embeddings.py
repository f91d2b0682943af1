"""OpenAI's embeddings: reads the body of `POST /v1/embeddings`, and writes the vectors."""

from typing import Annotated, Any, Literal

from msgspec import Meta, json

from forge.call.vectors import fault_in_vector
from forge.core import limits
from forge.core.chat import Reply, Request
from forge.core.errors import CallError, ErrorCode
from forge.core.vectors import embed_request, unpacked
from forge.serve.gateway.protocol import Count, ModelName, RequestPart, decoded, refuse

_Inputs = Annotated[list[str | int | list[int]], Meta(min_length=1)]


class EmbeddingsBody(RequestPart):
    input: str | _Inputs
    model: ModelName
    """There is no default, since vectors of two models cannot be compared."""
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] | None = None
    user: Any = None


_DECODER = json.Decoder(EmbeddingsBody)


def read_embeddings(data: bytes) -> tuple[EmbeddingsBody, Request]:
    body = decoded(_DECODER, data)
    given = [body.input] if isinstance(body.input, str) else body.input
    texts = [each for each in given if isinstance(each, str)]
    if len(texts) < len(given):
        hint = "In LangChain, set check_embedding_ctx_length=False"
        refuse("input", f"send text, since token ids belong to one model's vocabulary. {hint}")
    if len(texts) > limits.REQUEST_TEXTS:
        refuse("input", f"it has more than {limits.REQUEST_TEXTS:,} texts")
    if "" in texts:
        refuse("input", f"the text at index {texts.index('')} is empty")
    if not body.model:
        refuse("model", "it is empty")
    return body, embed_request(texts, body.dimensions)


def embeddings_reply(body: EmbeddingsBody, request: Request, reply: Reply) -> dict[str, Any]:
    """Raises CallError unless every vector is usable."""
    for vector in reply.vectors:
        if fault := fault_in_vector(vector, request, reply):
            raise fault
    if len(set(map(len, reply.vectors))) > 1:
        raise CallError(ErrorCode.INVALID_OUTPUT, f"{reply.model} gave vectors of different sizes")
    # Bytes are encoded as base64, and OpenAI's are in this same form.
    vectors = reply.vectors if body.encoding_format == "base64" else map(unpacked, reply.vectors)
    data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)]
    tokens = reply.usage.input_tokens if reply.usage else 0
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": reply.model, "data": data, "usage": usage}
