"""Tells a BERT reranker which tokens are the document's, which llama.cpp cannot do.

BERT adds one vector to a query's tokens and another to a document's. llama.cpp adds the first to all, and
that changes the ranking. So a converted reranker has each token twice. The second copy has the document's
vector built in, and is spelt in letters that no BERT tokenizer splits or changes. forge sends documents
in those letters.
"""

import re
import string
import unicodedata
from functools import cache

from msgspec.structs import replace

from forge.core.chat import Message, Request

HEADER_KEY = "forge.document_tokens"
"""A converted reranker's GGUF has it."""
SEPARATOR = "[SEP]"

_YI_SYLLABLES = 0xA000
_IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")


def respelt(text: str) -> str:
    """One letter for each byte."""
    return "".join([chr(_YI_SYLLABLES + byte) for byte in text.encode()])


def with_documents_respelt(request: Request) -> Request:
    documents = (" ".join(map(respelt, [*_words(text), SEPARATOR])) for text in request.texts)
    return replace(request, messages=(request.messages[0], *(Message("user", each) for each in documents)))


def _words(text: str) -> list[str]:
    """As an uncased BERT splits a text, before it looks for pieces."""
    return "".join(map(_normalised, unicodedata.normalize("NFD", text.lower()))).split()


@cache
def _normalised(character: str) -> str:
    category = unicodedata.category(character)
    if character in "\t\n\r":
        return " "
    if category in ("Mn", "Cc", "Cf", "Co", "Cs") or character == "\ufffd":
        return ""
    is_word = category[0] == "P" or character in string.punctuation or _IDEOGRAPH.match(character)
    return f" {character} " if is_word else character
