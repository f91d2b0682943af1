"""OpenAI's chat completions, and the servers that imitate them."""

import re

from forge import BatchApi, CallError, HttpRequest, JsonMode, Request, Target, Translator
from forge_plugins.dialects.base import LearningDialect
from forge_plugins.dialects.openai.flavours import flavour_of
from forge_plugins.dialects.openai.reply import OpenAITranslator
from forge_plugins.dialects.openai.request import build_request, field_names
from forge_plugins.dialects.refusals import mentions

_UNKNOWN_FIELD = r"unsupported|not supported|unknown|unrecogni[sz]ed|unexpected|not (permitted|allowed)"


class OpenAIDialect(LearningDialect):
    def build(self, request: Request, target: Target) -> HttpRequest:
        return build_request(request, target, self._refusals.of(target))

    def translator(self, target: Target, streamed: bool) -> Translator:
        return OpenAITranslator(streamed, self._finish_reasons(target, streamed))

    def batch_api(self, target: Target) -> BatchApi | None:
        from forge_plugins.dialects.openai.batches import OpenAIBatches

        return (
            OpenAIBatches(self._context.http, target, "openai")
            if target.server.kind in ("openai", "generic")
            else None
        )

    def learn(self, error: CallError, sent: HttpRequest, request: Request, target: Target) -> None:
        complaint, body = error.message.lower(), sent.body
        refused, flavour = self._refusals.of(target), flavour_of(target)
        if "stream_options" in body and re.search("stream_options|include_usage", complaint):
            self._refusals.note_for_server(target, "stream_options")
        cap = flavour.names["max_tokens"]
        if cap in body and mentions(complaint, cap) and re.search(_UNKNOWN_FIELD, complaint):
            refused.add("cap")
        mode: JsonMode = "none"
        if "response_format" in body and "response_format" not in (request.extra_body or ()):
            mode = "schema" if "json_schema" in body["response_format"] else "object"
        self._learn(error, request, target, sent=body, names=field_names(flavour, refused), mode=mode)
