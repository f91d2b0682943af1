"""The numbers and bullets of a Word document's lists and headings, which the file does not store as text."""

import re
from typing import Any

type Element = Any
"""An element of lxml, which has no type hints."""

_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


def attribute(element: Element, name: str) -> str | None:
    return next((value for key, value in element.items() if key.rpartition("}")[2] == name), None)


def value_at(element: Element, path: str) -> str | None:
    found = None if element is None else element.find(path)
    return None if found is None else attribute(found, "val")


def _by(key: str, parent: Element, name: str) -> dict[str | None, Element]:
    return {} if parent is None else {attribute(each, key): each for each in parent.iterfind(f"{{*}}{name}")}


class Numbering:
    def __init__(self, numbering: Element, styles: Element) -> None:
        self._lists = _by("numId", numbering, "num")
        self._definitions = _by("abstractNumId", numbering, "abstractNum")
        self._styles = _by("styleId", styles, "style")
        self._counts: dict[str | None, dict[int, int]] = {}
        """Lists that share a definition count on from one another."""
        self._begun: set[tuple[str, int]] = set()

    def label(self, paragraph: Element) -> str:
        """Counts the paragraph, so it is asked once for each, in order."""
        name = self._inherited(paragraph, "numId")
        if name is None or name not in self._lists:
            return ""
        depth = int(self._inherited(paragraph, "ilvl") or 0)
        definition = self._definition(name)
        levels = _by("ilvl", self._definitions.get(definition), "lvl")
        overrides = _by("ilvl", self._lists[name], "lvlOverride")
        for override in overrides.values():
            levels |= _by("ilvl", override, "lvl")
        level: Element = levels.get(str(depth))
        if value_at(level, "{*}numFmt") == "bullet":
            return "- "

        def start(depth: int) -> int:
            return int(value_at(levels.get(str(depth)), "{*}start") or 0)

        earlier = self._counts.get(definition, {})
        counts = {each: earlier.get(each, start(each)) for each in range(min(depth, 9))}
        counts[depth] = earlier[depth] + 1 if depth in earlier else start(depth)
        restart = value_at(overrides.get(str(depth)), "{*}startOverride")
        if restart and (name, depth) not in self._begun:
            counts[depth] = int(restart)
        self._begun.add((name, depth))
        self._counts[definition] = counts

        def number(match: re.Match[str]) -> str:
            each = int(match[1]) - 1
            is_legal = level is not None and level.find("{*}isLgl") is not None
            style = "decimal" if is_legal else value_at(levels.get(str(each)), "{*}numFmt") or "decimal"
            return _spelled(counts.get(each, start(each)), style)

        return (re.sub(r"%(\d)", number, value_at(level, "{*}lvlText") or "") + " ").lstrip()

    def _definition(self, name: str) -> str | None:
        definition = value_at(self._lists[name], "{*}abstractNumId")
        if style := value_at(self._definitions.get(definition), "{*}numStyleLink"):
            linked = value_at(self._styles.get(style), "{*}pPr/{*}numPr/{*}numId")
            return value_at(self._lists.get(linked), "{*}abstractNumId")
        return definition

    def _inherited(self, paragraph: Element, key: str) -> str | None:
        holder, style = paragraph, value_at(paragraph, "{*}pPr/{*}pStyle")
        for _ in range(20):  # Styles may be based on each other in a circle.
            if holder is None:
                break
            if (value := value_at(holder, f"{{*}}pPr/{{*}}numPr/{{*}}{key}")) is not None:
                return value
            holder = self._styles.get(style)
            style = value_at(holder, "{*}basedOn")
        return None


def _spelled(number: int, style: str) -> str:
    if style == "none":
        return ""
    if style.endswith("Letter") and 0 < number < 1000:
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif style.endswith("Roman") and 0 < number < 4000:
        text = ""
        for letters, worth in _ROMAN.items():
            times, number = divmod(number, worth)
            text += letters * times
    else:
        text = f"{number:02}" if style == "decimalZero" else str(number)
    return text.upper() if style.startswith("upper") else text
