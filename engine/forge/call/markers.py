"""Finds in a model's text what is no part of its answer: reasoning, template markers and further turns.

Each kind has a function for a whole text, and a class that gives the same result as the text streams.
"""

import re

from msgspec.structs import replace

from forge.core.chat import Request

_REASONING_TAGS = {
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

_START_MARKERS = (*_REASONING_TAGS, *_HEADERS, *_CHANNELS)
_MAY_BE_MARKED = re.compile(r"\s*+[<\[◁]")
_SPACE = re.compile(r"\s*")
# A raw line break cannot stand inside a JSON string, so this never matches a tag that is data there.
_LONE_CLOSER = re.compile(r"(?:^|\n)[ \t]*</think>|</think>(?=[ \t]*\r?\n)")

_END_MARKERS = (
    *("<|im_end|>", "<|endoftext|>"),  # ChatML: Qwen, Kimi, SmolLM and others
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>"),  # Llama, Granite
    *("<end_of_turn>", "<turn|>", "<eos>"),  # Gemma
    *("<|end|>", "<|return|>"),  # Phi, gpt-oss
    *("<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>"),  # Command
    "</s>",  # Mistral
    "<\uff5cend▁of▁sentence\uff5c>",  # DeepSeek
    "<seed:eos>",
    "<|user|>",  # GLM
)
_LONGEST_END_MARKER = max(map(len, _END_MARKERS))
_ROLE = "(?:system|user|assistant|model)"
_TURN = (
    rf"(?:<\|im_start\|>|<start_of_turn>|<\|turn>){_ROLE}|<\|{_ROLE}\|>"
    rf"|<\|(?:start_header_id|header_start)\|>{_ROLE}<\|(?:end_header_id|header_end)\|>"
)
# A raw line break cannot stand in a JSON string or in inline code, so a turn quoted there never matches.
_NEXT_TURN = re.compile(rf"(?:{_TURN})\n|\Z")
_ANY_TURN = re.compile(rf"{_TURN}|<\|start\|>{_ROLE}")
_END = rf"(?!<\|user\|>\n)(?:{'|'.join(map(re.escape, _END_MARKERS))})\s*+"
_ENDS = re.compile(rf"(?:{_END})++")
_POSSIBLE_END = re.compile(rf"{_END}(?=<|\Z)")
_IN_A_SENTENCE = re.compile(r"(?:[\w,=] +|:\s*)\Z")
_STRUCK_OUT = re.compile(r"<s[ >]")

# For `transcript_guard`: some models go on to write the other side of the conversation.
_STOPS = ("\nUser:", "\nSystem:", "\nAssistant:", "\nHuman:")
_LEAK = re.compile("|".join(_STOPS))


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
    for tag, closer in _REASONING_TAGS.items():
        if text.startswith(tag):
            return tag, closer
    for header in _HEADERS:
        # One that a sentence goes on from is only mentioned.
        if text.startswith(header) and text[len(header) : len(header) + 1] not in ("", " ", ",", ":"):
            return header, None
    return None


def _may_become_marker(text: str) -> bool:
    is_in_channel = text.startswith(_CHANNELS) and len(text) < _CHANNEL_CHARS and "\n" not in text
    return is_in_channel or any(marker.startswith(text) for marker in _START_MARKERS)


def _past_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _after_marker(text: str) -> str:
    """An answer that starts on a line of its own keeps its indent."""
    start = _past_space(text, 0)
    line = text.rfind("\n", 0, start)
    return text[line + 1 if line >= 0 and start < len(text) else start :]


def trimmed(text: str) -> str:
    """Without blank lines before it and white space after. The first line keeps its indent."""
    return _from_first_line(text).rstrip()


def without_turn_end(text: str) -> str:
    """Without the markers that end the turn, and any further turns that the model went on to write."""
    if "<" in text:
        for ends in _ENDS.finditer(text):
            if _NEXT_TURN.match(text, ends.end()) and not _is_mentioned(text, ends.start()):
                return text[: ends.start()]
    return text


def _from_first_line(text: str) -> str:
    return text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]


def _is_mentioned(text: str, at: int) -> bool:
    """The marker ends a sentence about it, a quoted turn or an HTML element, or is in a code block."""
    return bool(
        _IN_A_SENTENCE.search(text, max(0, at - 8), at)
        or _ANY_TURN.search(text, 0, at)
        or (text.startswith("</s>", at) and _STRUCK_OUT.search(text, 0, at))
        or (text.count("```", 0, at) % 2 and text.find("```", at) > 0)
    )


class Trimmer:
    """Gives `trimmed(without_turn_end(text))` as the text comes, however it is split."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._held: list[str] = []
        self._given = 0
        self._waits_for_end = False
        self._is_plain = False
        """The answer has begun, and all that is held is one piece of white space."""

    def feed(self, text: str) -> str:
        self._pieces.append(text)
        if self._is_plain and "<" not in text and (certain := text.rstrip()):  # As nearly every piece is.
            self._held, certain = [text[len(certain) :]], self._held[0] + certain
            self._given += len(certain)
            return certain
        self._is_plain = False
        self._held.append(text)
        if self._waits_for_end or not text.strip():
            return ""
        text = "".join(self._held)
        if not self._given:
            text = _from_first_line(text)
        certain = text[: self._doubt_from(text)].rstrip()
        self._held = [text[len(certain) :]]
        self._given += len(certain)
        self._is_plain = bool(self._given) and "<" not in self._held[0]
        return certain

    def end(self) -> str:
        return trimmed(without_turn_end("".join(self._pieces)))[self._given :]

    def _doubt_from(self, text: str) -> int:
        if marker := _POSSIBLE_END.search(text):
            self._waits_for_end = marker.end() < len(text)
            return marker.start()
        at = text.rfind("<", -_LONGEST_END_MARKER)
        return at if at >= 0 and any(each.startswith(text[at:]) for each in _END_MARKERS) else len(text)


class LeakCutter:
    """Passes text on until a leaked line starts, however the text is split."""

    def __init__(self) -> None:
        self._held = ""
        self.cut = False

    def feed(self, text: str) -> str:
        if self.cut:
            return ""
        text, self._held = self._held + text, ""
        if leak := _LEAK.search(text):
            self.cut = True
            return text[: leak.start()]
        line = text.rfind("\n")
        if line >= 0 and any(stop.startswith(text[line:]) for stop in _STOPS):
            text, self._held = text[:line], text[line:]
        return text

    def end(self) -> str:
        return self._held


def without_leak(text: str) -> str:
    cutter = LeakCutter()
    return cutter.feed(text) + cutter.end()


def guarded(request: Request) -> Request:
    """The request as `transcript_guard` sends it."""
    messages = tuple(
        replace(message, content=without_leak(message.content)) if message.role == "assistant" else message
        for message in request.messages
    )
    if request.stop:
        # Some servers take only four stops, so the user's win; the reply is still cut here.
        return replace(request, messages=messages)
    return replace(request, messages=messages, stop=_STOPS, optional=(*request.optional, "stop"))
