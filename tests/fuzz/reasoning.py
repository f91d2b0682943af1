"""The reasoning splitter, the transcript guard and the trimmer.

Nothing may be raised, and any split gives what a plain regular expression finds in the whole text.
"""

import re

import atheris
from harness import any_split, fuzz

with atheris.instrument_imports(include=["forge"]):
    from forge.call.markers import (
        LeakCutter,
        ReasoningSplitter,
        Trimmer,
        split_reasoning,
        trimmed,
        without_turn_end,
    )

WORDS = ["<think>", "</think>", "<thinking>", "</thinking>", "[THINK]", "[/THINK]", "<think", "</", "["]
WORDS += ["\n", "\r\n", " ", "\u3000", "中", "\nUser:", "\nHuman", ":"]
WORDS += ["<|im_end|>", "<|im_start|>user", "<|user|>", "</s>", "<s>", "```"]
THOUGHT = re.compile(r"\s*(?:<(think|thinking)>(.*?)(?:</\1>|\Z)|\[THINK](.*?)(?:\[/THINK]|\Z))", re.DOTALL)


def parted(text):
    reasoning, rest = "", text
    while found := THOUGHT.match(rest):
        reasoning, rest = reasoning + (found[2] or found[3] or ""), rest[found.end() :]
    return reasoning, text if rest == text else re.sub(r"\A(?:\s*\Z|\s*\n|\s*)", "", rest)


def check(data):
    text = "".join(chr(byte) if byte < 128 else WORDS[byte % len(WORDS)] for byte in data)
    reasoning, answer = parted(text)
    assert split_reasoning(text, opener_may_be_missing=False) == (reasoning.strip(), answer)
    assert text.endswith(split_reasoning(text, opener_may_be_missing=True)[1])
    for pieces in (any_split(text), text):
        splitter, cutter = ReasoningSplitter(), LeakCutter()
        parts = [*map(splitter.feed, pieces), splitter.end()]
        assert tuple(map("".join, zip(*parts, strict=True))) == (reasoning, answer)
        kept = "".join(map(cutter.feed, pieces)) + cutter.end()
        assert kept == re.split("\n(?:User|System|Assistant|Human):", text)[0]
        trimmer = Trimmer()
        assert "".join(map(trimmer.feed, pieces)) + trimmer.end() == trimmed(without_turn_end(text))


fuzz(check, [b" <think>a</think>\nb", b"a\n</think>\nb\nUser: c"])
