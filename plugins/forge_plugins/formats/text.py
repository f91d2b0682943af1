"""Plain text, Markdown and YAML."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import yaml

from forge import Row, Source, limits, load_yaml, yaml_items
from forge_plugins.formats.reading import filled_lines, only_list, open_text, refusal, rows_of, too_large


class TextReader:
    def rows(self, source: Source) -> Iterator[Row]:
        return ({"text": line} for _, line in filled_lines(source))

    def load(self, source: Source) -> list[str]:
        return [line for _, line in filled_lines(source)]


class MarkdownReader:
    def rows(self, source: Source) -> Iterator[Row]:
        if (text := self.load(source)).strip():
            yield {"text": text}

    def load(self, source: Source) -> str:
        with open_text(source) as file:
            text = file.read(limits.ROW_BYTES + 1)
        if len(text) > limits.ROW_BYTES:
            raise too_large(source, 1)
        return text


class YamlReader:
    """YAML rows: a list, a document a row, or a mapping around one list."""

    def rows(self, source: Source) -> Iterator[Row]:
        return rows_of(_items(source), source)

    def load(self, source: Source) -> Any:
        with open_text(source) as text:
            document = load_yaml(text, source.name)
        if document is None:
            raise refusal(source, None, "the file is empty")
        return document


def _items(source: Source) -> Iterator[tuple[int | None, Any]]:
    with open_text(source) as text:
        items = ((line, item) for line, item in yaml_items(text, source.name) if item is not None)
        first = list(islice(items, 2))
        if len(first) != 1 or _has_top_list(source):
            yield from chain(first, items)
            return
    line, document = first[0]
    if not isinstance(document, dict):
        fix = "Start each row with '- ', or set `format: text` for a row a line."
        raise refusal(source, line, "the file is one value, not a list of rows", fix)
    key = only_list([key for key, value in document.items() if isinstance(value, list)], source, line)
    yield from ((None, item) for item in document[key] if item is not None)


def _has_top_list(source: Source) -> bool:
    """Tells a list of one row from a mapping that wraps the rows."""
    with open_text(source) as text:
        events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        first = next((event for event in events if isinstance(event, yaml.CollectionStartEvent)), None)
    return isinstance(first, yaml.SequenceStartEvent)
