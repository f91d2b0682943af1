"""Parser rules for what models write that CommonMark misreads: arithmetic, paths, TeX and CJK emphasis."""

import re
from unicodedata import east_asian_width

from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

# No formula holds its own opening mark, so a text of many such marks is still read in one pass.
_TEX = re.compile(
    r"\\\((?:(?!\\\().)+?\\\)"
    r"|\\\[(?:(?!\\\[).)+?\\\]"
    r"|\$\$[^$`]+\$\$"
    r"|(?<![A-Za-z0-9])\$(?!\s)[^$`\n]+(?<!\s)\$(?![A-Za-z0-9])",  # Not prices, nor a shell's variables.
    re.DOTALL,
)
_TEX_OPENING = re.compile(r"\\\[|\$\$|\\begin(\{[A-Za-z]+\*?\})")
_MOST_TEX_LINES = 60
_LONGEST_PATH = 260
_PATH_SO_FAR = re.compile(r"\b[A-Za-z]:(?:\\[^\n]*)?\Z|(?:\\[\w\\][^\s]*|[.~%])\Z")
_PATH_TO_COME = re.compile(r"\S{0,80}?\\[A-Za-z0-9]")
_LIST_NUMBER = re.compile(r"(?:\A|\s)\d+\Z")
_MARKUP = frozenset("*_`#|~<>[]$&!+-\n")
_BACKSLASH = re.compile(r"\\[\\_]*")
_SPECIAL_NAME = re.compile(r"__[a-z]+(?:_[a-z]+)*__")
_BOLD_LETTERS = re.compile(r"(?<=[A-Za-z])\*\*[A-Za-z]{2,}\*\*")


def keep_notation(parser: MarkdownIt) -> None:
    parser.block.ruler.before("table", "tex", _tex_block, {"alt": ["paragraph"]})
    parser.inline.ruler.before("escape", "tex", _tex)
    parser.inline.ruler.before("escape", "backslash", _backslash)
    parser.inline.ruler.at("emphasis", _emphasis)


def _tex_block(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A formula on lines of its own, where `=` or `- x` would make a heading or a list."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    if not (opening := _TEX_OPENING.match(line(first))):
        return False
    closing = {"\\[": "\\]", "$$": "$$"}.get(opening[0], f"\\end{opening[1]}")
    if closing in line(first)[opening.end() :]:
        return False
    for last in range(first + 1, min(end, first + _MOST_TEX_LINES)):
        text = line(last)
        if text.endswith(closing):
            if not silent:
                token = state.push("fence", "code", 0)
                token.info, token.content = "tex", state.getLines(first, last + 1, state.sCount[first], True)
                state.line = last + 1
            return True
        if not text or text.startswith(opening[0]):
            break
    return False


def _tex(state: StateInline, silent: bool) -> bool:
    if not (formula := _TEX.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("code_inline", "code", 0).content = formula[0]
    state.pos = formula.end()
    return True


def _backslash(state: StateInline, silent: bool) -> bool:
    """It is an escape only before markup, and never in a path."""
    text, start = state.src, state.pos
    if not (found := _BACKSLASH.match(text, start, state.posMax)):
        return False
    before, after = text[max(0, start - _LONGEST_PATH) : start], text[start + 1 : start + 2]
    may_escape = after in _MARKUP or (after in (".", ")") and _LIST_NUMBER.search(before))
    if may_escape and not (_PATH_SO_FAR.search(before) or _PATH_TO_COME.match(text, start + 1)):
        return False
    return _as_text(state, found, silent)


def _emphasis(state: StateInline, silent: bool) -> bool:
    text, start = state.src, state.pos
    if name := _SPECIAL_NAME.match(text, start, state.posMax):
        return _as_text(state, name, silent)
    if not rules_inline.emphasis.tokenize(state, silent):
        return False
    if text[start] == "*":
        length = state.pos - start
        before, after = text[start - 1 : start] or " ", text[state.pos : state.pos + 1] or " "
        for mark in state.delimiters[-length:] if length <= 3 else ():
            if _is_wide(before) or _is_wide(after):
                # These scripts put no space between punctuation and a word, which CommonMark counts on.
                mark.open, mark.close = not after.isspace(), not before.isspace()
            elif _is_operator(before, after) and not _BOLD_LETTERS.match(text, start):
                mark.open = False
                mark.close &= length > 1 and not after.isdigit()
    return True


def _is_operator(before: str, after: str) -> bool:
    """Whether stars between these multiply, raise to a power or match file names."""
    if before in "/\\":
        return after in "/\\._"
    return (before.isalnum() or before in ")]") and (after.isalnum() or after in "([")


def _is_wide(character: str) -> bool:
    return east_asian_width(character) in "WFH"


def _as_text(state: StateInline, found: re.Match[str], silent: bool) -> bool:
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True
