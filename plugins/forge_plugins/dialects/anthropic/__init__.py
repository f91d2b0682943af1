"""Anthropic's Messages API, and the servers that imitate it."""

from forge import BatchApi, CallError, HttpRequest, JsonMode, Request, Target, Translator
from forge_plugins.dialects.anthropic.reply import AnthropicTranslator
from forge_plugins.dialects.anthropic.request import FIELD_NAMES, build_request
from forge_plugins.dialects.base import LearningDialect


class AnthropicDialect(LearningDialect):
    def build(self, request: Request, target: Target) -> HttpRequest:
        return build_request(request, target, self._refusals.of(target))

    def translator(self, target: Target, streamed: bool) -> Translator:
        return AnthropicTranslator(streamed, self._finish_reasons(target, streamed))

    def batch_api(self, target: Target) -> BatchApi | None:
        from forge_plugins.dialects.anthropic.batches import AnthropicBatches

        return (
            AnthropicBatches(self._context.http, target, "anthropic")
            if target.server.kind == "anthropic"
            else None
        )

    def learn(self, error: CallError, sent: HttpRequest, request: Request, target: Target) -> None:
        if "cache_control" in error.message:
            self._refusals.note_for_server(target, "cache_control")
        mode: JsonMode = "schema" if "format" in (sent.body.get("output_config") or ()) else "none"
        self._learn(error, request, target, sent=sent.body, names=FIELD_NAMES, mode=mode)
