"""A model's Markdown as HTML that runs nothing and loads nothing."""

import re
from collections.abc import Sequence
from functools import cache
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token

from forge.chat.notation import keep_notation
from forge.core import limits

_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_MOST_NESTING = 20
_MOST_CELLS = 100_000


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


class _Renderer(RendererHTML):
    def link_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        tokens[index].attrs |= {"target": "_blank", "rel": "noopener noreferrer nofollow"}
        return self.renderToken(tokens, index, options, env)

    def th_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        # The console's content security policy allows no style attribute.
        if style := tokens[index].attrs.pop("style", None):
            tokens[index].attrs["align"] = str(style).removeprefix("text-align:")
        return self.renderToken(tokens, index, options, env)

    td_open = th_open


@cache
def _parser() -> MarkdownIt:
    options = {"html": False, "breaks": True, "maxNesting": _MOST_NESTING}
    # Each use of a reference repeats its address, so a short text could make a huge page.
    parser = _Parser("js-default", options, renderer_cls=_Renderer).disable(["image", "reference"])
    parser.use(keep_notation)
    parser.render("a")  # It compiles its rules on first use, which threads must not share.
    return parser


def html_of(markdown: str) -> str:
    """Plain text if it is too large, or so deep that the parser would leave some out."""
    if len(markdown) <= limits.MARKDOWN_CHARS and _most_cells(markdown) <= _MOST_CELLS:
        parser = _parser()
        tokens = parser.parse(markdown)
        if all(token.level < _MOST_NESTING - 1 for token in tokens):
            return str(parser.renderer.render(tokens, parser.options, {}))
    return f"<pre>{escape(markdown)}</pre>"


def _most_cells(markdown: str) -> int:
    """A table's short rows are filled out to its width."""
    lines = markdown.splitlines()
    return len(lines) * max((line.count("|") for line in lines), default=0)
