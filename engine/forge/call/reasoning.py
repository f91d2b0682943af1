"""Separates the answer from what a reply may start with: reasoning in tags, and a chat template's headers."""

import re

_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "◁think▷": "◁/think▷",  # Kimi
    "<seed:think>": "</seed:think>",
}
_HEADERS = (
    *("<|im_start|>assistant", "<|im_sep|>"),  # ChatML
    *("<|start_header_id|>assistant<|end_header_id|>", "<|header_start|>assistant<|header_end|>"),  # Llama
    *("<start_of_turn>model", "<|turn>model"),  # Gemma
    "<|assistant|>",  # Phi, GLM
    "<\uff5cAssistant\uff5c>",  # DeepSeek
    "<|START_RESPONSE|>",  # Command
    "<|start_of_role|>assistant<|end_of_role|>",  # Granite
)
# gpt-oss writes messages on channels, and only the final one is the answer.
_CHANNELS = ("<|start|>assistant", "<|channel|>analysis", "<|channel|>commentary", "<|channel|>final")
_CHANNEL = re.compile(rf"(?:{'|'.join(map(re.escape, _CHANNELS))}).*?<\|message\|>")
_CHANNEL_CHARS = 200
_ASIDE = re.compile(r"<\|channel\|>(?!final)")
_BARE_CHANNELS = re.compile(r"analysis(?=\w)(.*?)assistantfinal", re.S)
"""What is left of them where the server drops special tokens."""

_MARKERS = (*_TAGS, *_HEADERS, *_CHANNELS)
_MAY_BE_MARKED = re.compile(r"\s*+[<\[◁]")
_SPACE = re.compile(r"\s*")
# A raw line break cannot stand inside a JSON string, so this never matches a tag that is data there.
_LONE_CLOSER = re.compile(r"(?:^|\n)[ \t]*</think>|</think>(?=[ \t]*\r?\n)")


class ReasoningSplitter:
    """Any split of the same text gives the same reasoning and answer. Later tags are part of the answer."""

    def __init__(self) -> None:
        self._held = ""
        self._space: list[str] = []
        self._closer: str | None = None
        self._is_marked = False
        self._answering = False

    def feed(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        if self._answering:
            return "", text
        text, self._held = self._held + text, ""
        reasoning: list[str] = []
        at = 0
        while True:
            if self._closer:
                end = text.find(self._closer, at)
                if end < 0:
                    end = max(at, len(text) - len(self._closer) + 1)
                    self._held = text[end:]
                    return "".join([*reasoning, text[at:end]]), ""
                reasoning.append(text[at:end])
                at, self._closer = end + len(self._closer), None
            start, at = at, _past_space(text, at)
            self._space.append(text[start:at])
            ahead = text[at : at + _CHANNEL_CHARS]
            if marker := _marker_at_start(ahead):
                at, self._closer = at + len(marker[0]), marker[1]
                self._is_marked, self._space = True, []
            elif _may_become_marker(ahead):
                self._held = ahead
                return "".join(reasoning), ""
            else:
                self._answering = True
                return "".join(reasoning), self._answer(text[at:])

    def end(self) -> tuple[str, str]:
        if self._answering:
            return "", ""
        return (self._held, "") if self._closer else ("", self._answer(self._held))

    def _answer(self, text: str) -> str:
        text = "".join([*self._space, text])
        return _after_marker(text) if self._is_marked else text


def split_reasoning(text: str, opener_may_be_missing: bool) -> tuple[str, str]:
    """The reasoning and the answer in a whole reply.

    Some chat templates put `<think>` in the prompt, so that the reply holds only the closing tag.
    """
    is_unopened = opener_may_be_missing and "<think" not in text and "[THINK]" not in text
    if is_unopened and (closer := _LONE_CLOSER.search(text)):
        return text[: closer.start()].strip(), _after_marker(text[closer.end() :])
    if bare := _BARE_CHANNELS.match(text):
        return bare[1].strip(), _after_marker(text[bare.end() :])
    if not _MAY_BE_MARKED.match(text):
        return "", text
    splitter = ReasoningSplitter()
    reasoning, answer = map("".join, zip(splitter.feed(text), splitter.end(), strict=True))
    return reasoning.strip(), answer


def _marker_at_start(text: str) -> tuple[str, str | None] | None:
    """The marker, and what will close it if it opens reasoning."""
    if channel := _CHANNEL.match(text):
        return channel[0], "<|end|>" if _ASIDE.search(channel[0]) else None
    for tag, closer in _TAGS.items():
        if text.startswith(tag):
            return tag, closer
    for header in _HEADERS:
        # One that a sentence goes on from is only mentioned.
        if text.startswith(header) and text[len(header) : len(header) + 1] not in ("", " ", ",", ":"):
            return header, None
    return None


def _may_become_marker(text: str) -> bool:
    is_in_channel = text.startswith(_CHANNELS) and len(text) < _CHANNEL_CHARS and "\n" not in text
    return is_in_channel or any(marker.startswith(text) for marker in _MARKERS)


def _past_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _after_marker(text: str) -> str:
    """An answer that starts on a line of its own keeps its indent."""
    start = _past_space(text, 0)
    line = text.rfind("\n", 0, start)
    return text[line + 1 if line >= 0 and start < len(text) else start :]
