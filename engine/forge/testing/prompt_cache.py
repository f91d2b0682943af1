"""A provider's prompt cache, which holds a prompt as far as its last mark."""

from dataclasses import replace

from forge.testing.script import Answer, Call, Json, count_tokens, sent_messages, text_of

_LEAST_TOKENS = 1024


class PromptCache:
    def __init__(self) -> None:
        self._prefixes: set[tuple[str, str]] = set()

    def billed(self, call: Call, answer: Answer, *, marks_the_end: bool = False) -> Answer:
        """The answer, with the reads and writes in its usage."""
        prefixes = _marked_prefixes(call.body, marks_the_end)
        sizes = {prefix: size for prefix in prefixes if (size := count_tokens(prefix)) >= _LEAST_TOKENS}
        if not sizes or answer.usage is None:
            return answer
        read = max(
            (size for prefix, size in sizes.items() if (call.model, prefix) in self._prefixes), default=0
        )
        self._prefixes.update((call.model, prefix) for prefix in sizes)
        usage = replace(answer.usage, cached_tokens=read, cache_write_tokens=max(sizes.values()) - read)
        return replace(answer, usage=usage)


def _marked_prefixes(body: Json, marks_the_end: bool) -> list[str]:
    text, prefixes = "", []
    for message in sent_messages(body):
        content = message.get("content")
        for part in content if isinstance(content, list) else [{"text": content}]:
            text += text_of([part])
            if "cache_control" in part or "prompt_cache_breakpoint" in part:
                prefixes.append(text)
        text += "\n"
    return [*prefixes, text] if marks_the_end else prefixes
