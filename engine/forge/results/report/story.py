"""A row's whole story: its cells, and each step's messages and replies, cut to fit an allowance."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

from msgspec import Struct, json, to_builtins

from forge.core.chat import Message, Reply, Request
from forge.results.output_rows import StepEntry
from forge.results.report.index import RunIndex, is_vector
from forge.results.report.kept import UNREADABLE
from forge.results.report.rows import ReadRow
from forge.steps.asker import is_repair
from forge.store.run_files import KeptCall

_MOST_CELLS = 500
_MOST_CALLS = 500
_MARKUP_CHARS = 200
"""About what a cell costs a page besides its value. A call costs three times that."""
_ROLES = {"system": "System", "user": "User", "assistant": "Assistant", "tool": "Tool result"}


class Text(Struct):
    text: str
    is_json: bool = False
    cut: int = 0
    """How many characters were left off."""


class Turn(Struct):
    """A message that was sent, a reply, or the error that came in place of one."""

    title: str
    kind: str
    text: Text
    images: int = 0
    tool_calls: list[tuple[str, Text]] = []
    reasoning: Text | None = None
    reply: Reply | None = None


class Conversation(Struct):
    """The calls of one step for one item and sample."""

    sample: int
    settings: Text | None
    turns: list[Turn]
    is_for_vectors: bool


class StepStory(Struct):
    name: str
    value: Text | None
    entry: StepEntry | None
    conversations: list[Conversation]
    calls_cut: int


class Story(Struct):
    row: ReadRow
    error: Text | None
    inputs: list[tuple[str, Text]]
    cells_cut: int
    steps: list[StepStory]
    changes: list[tuple[str, Text, Text]]
    """Against another run: what changed, and its old and new text."""
    calls_missing: str | None


def text_of(value: Any) -> Text:
    if isinstance(value, str):
        return Text(value)
    if is_vector(value):
        return Text(f"[{', '.join(f'{each:.4g}' for each in value[:4] if type(each) is float)}, …]", True)
    return Text(json.format(json.encode(value)).decode(), True)


def story_of(
    index: RunIndex,
    row: ReadRow,
    allowance: int,
    old: ReadRow | None = None,
    old_index: RunIndex | None = None,
) -> Story:
    return _StoryBuilder(allowance).story(index, row, old, old_index)


class _StoryBuilder:
    def __init__(self, allowance: int) -> None:
        self._allowance = allowance
        self._texts: list[Text] = []

    def _text(self, value: Any) -> Text:
        self._texts.append(text := text_of(value))
        return text

    def story(self, index: RunIndex, row: ReadRow, old: ReadRow | None, old_index: RunIndex | None) -> Story:
        names = index.layouts[row.phase].steps
        inputs = [name for name in row.cells if name not in names]
        kept = inputs[: min(_MOST_CELLS, self._allowance // _MARKUP_CHARS)]
        calls, missing = _calls_by_step(index, row)
        most = max(2, min(_MOST_CALLS, self._allowance // (3 * _MARKUP_CHARS)) // (len(calls) or 1))
        steps = [self._step(name, row, calls.get(name, []), most) for name in names]
        changes: list[tuple[str, Text, Text]] = []
        if old is not None:
            old_row = old_index and old_index.row(old.id)
            old_calls = _calls_by_step(old_index, old_row)[0] if old_index and old_row else {}
            for name in names:
                pairs = {name: (old.cells.get(name), row.cells.get(name))}
                if name in calls and name in old_calls:
                    pairs[f"Sent for {name}"] = (
                        _sent(old_calls[name][0].request),
                        _sent(calls[name][0].request),
                    )
                changes += [(what, self._text(a), self._text(b)) for what, (a, b) in pairs.items() if a != b]
        story = Story(
            row,
            self._text(row.facts.error.message) if row.facts.error else None,
            [(name, self._text(row.cells[name])) for name in kept],
            len(inputs) - len(kept),
            [step for step in steps if step.value or step.conversations],
            changes,
            missing if any(name not in calls for name in row.facts.steps) or row.facts.error else None,
        )
        self._share()
        return story

    def _step(self, name: str, row: ReadRow, calls: list[KeptCall], most: int) -> StepStory:
        """Of too many calls, those that failed are kept first."""
        failed = {call.position for call in calls if call.error}
        kept = sorted(calls, key=lambda call: (call.position not in failed, call.position))[:most]
        kept.sort(key=lambda call: call.position)
        conversations = [
            self._conversation(list(own)) for _, own in groupby(kept, lambda call: call.position)
        ]
        value = self._text(row.cells[name]) if name in row.cells else None
        return StepStory(name, value, row.facts.steps.get(name), conversations, len(calls) - len(kept))

    def _conversation(self, calls: list[KeptCall]) -> Conversation:
        """Each request repeats the one before, so only what it adds is told."""
        turns: list[Turn] = []
        before: KeptCall | None = None
        for call in calls:
            turns += [self._sent_turn(message) for message in _added(before, call.request)]
            if (reply := call.reply) is not None:
                turn = self._turn("Reply", "reply", reply.as_message())
                turn.reply, turn.reasoning = reply, self._text(reply.reasoning) if reply.reasoning else None
                turns.append(turn)
            if call.error:
                turns.append(Turn("Error", "error", self._text(call.error)))
            before = call
        settings = _settings(calls[0].request)
        return Conversation(
            calls[0].sample, self._text(settings) if settings else None, turns, "purpose" in settings
        )

    def _sent_turn(self, message: Message) -> Turn:
        if is_repair(message):
            return self._turn("Repair", "repair", message)
        if message.is_error:
            return self._turn("Tool error", "repair", message)
        return self._turn(_ROLES[message.role], message.role, message)

    def _turn(self, title: str, kind: str, message: Message) -> Turn:
        calls = [(call.name, self._text(call.arguments)) for call in message.tool_calls]
        return Turn(title, kind, self._text(message.content), len(message.images), calls)

    def _share(self) -> None:
        """Short texts stay whole, and long ones share what is left."""
        left = self._allowance
        for place, each in enumerate(sorted(self._texts, key=lambda each: len(each.text))):
            size = min(len(each.text), left // (len(self._texts) - place))
            each.text, each.cut = each.text[:size], len(each.text) - size
            left -= size


def _calls_by_step(index: RunIndex, row: ReadRow) -> tuple[dict[str, list[KeptCall]], str | None]:
    """Also why some may be missing."""
    calls: dict[str, list[KeptCall]] = {}
    try:
        for call in index.calls_of(row):
            calls.setdefault(call.step, []).append(call)
    except UNREADABLE:
        return calls, "The run's calls are no longer kept."
    return calls, index.calls_missing


def _added(before: KeptCall | None, request: Request) -> Iterator[Message]:
    messages, shared = request.messages, 0
    if before is not None and before.reply is not None:
        pairs = zip(before.request.messages, messages, strict=False)
        shared = next((place for place, (a, b) in enumerate(pairs) if a != b), len(before.request.messages))
        following = messages[shared : shared + 1]
        # Without the last reply in it, this request is the start of another conversation.
        is_carried_on = (
            following
            and following[0].role == "assistant"
            and (following[0].content == before.reply.as_message().content)
        )
        shared = shared + 1 if is_carried_on else 0
    return islice(messages, shared, None)


def _settings(request: Request) -> dict[str, Any]:
    fields: dict[str, Any] = to_builtins(request)
    return {name: value for name, value in fields.items() if name not in ("messages", "optional")}


def _sent(request: Request) -> str:
    parts = [f"{_ROLES[message.role]}: {message.content}" for message in request.messages]
    return "\n\n".join(
        [*parts, *(f"{name}: {json.encode(each).decode()}" for name, each in _settings(request).items())]
    )
