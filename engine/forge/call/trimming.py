"""Takes off an answer what is no part of it: white space round it, and a leaked end of its turn."""

import re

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
_LONGEST = max(map(len, _END_MARKERS))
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

    def feed(self, text: str) -> str:
        self._pieces.append(text)
        self._held.append(text)
        if self._waits_for_end or not text.strip():
            return ""
        text = "".join(self._held)
        if not self._given:
            text = _from_first_line(text)
        certain = text[: self._doubt_from(text)].rstrip()
        self._held = [text[len(certain) :]]
        self._given += len(certain)
        return certain

    def end(self) -> str:
        return trimmed(without_turn_end("".join(self._pieces)))[self._given :]

    def _doubt_from(self, text: str) -> int:
        if marker := _POSSIBLE_END.search(text):
            self._waits_for_end = marker.end() < len(text)
            return marker.start()
        at = text.rfind("<", -_LONGEST)
        return at if at >= 0 and any(each.startswith(text[at:]) for each in _END_MARKERS) else len(text)
