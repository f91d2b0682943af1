"""The pieces of HTML that show a run. The console asks for them one by one, and a report holds them all."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from msgspec import json

from forge.core.text import counted
from forge.results import text
from forge.results.gates import Verdict, verdict_of
from forge.results.phases import phase_views
from forge.results.report import wording
from forge.results.report.index import RunIndex
from forge.results.report.measures import is_priced, measures_of
from forge.results.report.pairing import FLIPS, Pairing
from forge.results.report.plots import confusion_of, plot
from forge.results.report.rows import OUTCOMES, TAG_CHARS, ReadRow, cause_name, tag
from forge.results.report.story import story_of, text_of
from forge.templating.values import as_text

PAGE_ROWS = 50
_PREVIEW_CHARS = 240
_PREVIEWED_STEPS = 3
_UNJUDGED = Verdict(
    "warn",
    "Output file",
    "An output does not name its gates or aggregates, so nothing is judged and scores take the usual ones.",
)


class Pages:
    def __init__(self, index: RunIndex, address: str = "#") -> None:
        """`address` is that of the page, to which links add a query."""
        self._index, self._address = index, address
        run = index.run
        self._summary = summary = wording.with_short_matrices(run.summary)
        self.name = Path(summary.pipeline).name
        self._shared = {
            "summary": summary,
            "index": index,
            "name": self.name,
            "verdict": verdict_of(summary) if run.is_judged else _UNJUDGED,
            "names": index.readers[run.last_phase].names,
            "has_matrix": len(summary.combinations) > 1,
            "has_phases": run.last_phase > 1,
            "link": self._link,
            "preview": self._preview,
            "answers": self._answers,
        }

    def render(self, template: str, **values: Any) -> Markup:
        return Markup(_environment().get_template(template).render(self._shared | values))

    def frame(self, **lists: Any) -> Markup:
        """The overview, and the tabs and filters of the lists. A report gives the lists too."""
        index, summary = self._index, self._summary
        options: dict[str, dict[str, int]] = {}
        for each, rows in sorted(index.counts.items()):
            if each.startswith(("outcome=", "cause=", "check=", "score=", "phase=")):
                [(name, value)] = parse_qsl(each)
                options.setdefault(name, {})[value] = rows
        tokens = [_token_counts(index.tokens, side) for side in (0, 1)]
        return self.render(
            "frame.html",
            phases=list(phase_views(index.run.summary)),
            measures=list(measures_of(summary, index)),
            is_priced=is_priced(summary),
            long_values=list(self._long_values()),
            options=options,
            latency=plot({model: Counter(use.seconds) for model, use in summary.models.items()}, 0.001),
            input_tokens=plot(tokens[0], 10),
            output_tokens=plot(tokens[1], 10),
            uncounted=sum(counts[None, None] for counts in index.tokens.values()),
            **({"lists": None, "picked": None} | lists),
        )

    def rows(self, ids: Iterable[int], stories: Mapping[int, Markup] | None = None) -> Markup:
        return self.render("list-rows.html", rows=self._index.rows(ids), stories=stories)

    def inputs(self, ids: Iterable[int]) -> Markup:
        index = self._index
        inputs = [(index.rows(index.input_of(id)), index.tags_in("inputs", id)) for id in ids]
        return self.render("list-inputs.html", inputs=inputs)

    def changes(self, ids: Iterable[int], pairing: Pairing) -> Markup:
        index = self._index
        pairs = [
            (pairing.old_row(row.id), row, index.tags_in(pairing.table, row.id)) for row in index.rows(ids)
        ]
        return self.render("list-changes.html", pairs=pairs, is_run=pairing.old_summary is not None)

    def comparison(self, pairing: Pairing, against: str | None = None) -> Markup:
        """`against` is what links call the other run."""
        old = pairing.old_summary and wording.with_short_matrices(pairing.old_summary)
        return self.render(
            "comparison.html",
            pairing=pairing,
            new=wording.with_short_matrices(pairing.summary),
            old=old,
            against=against,
        )

    def story(
        self, row: ReadRow, allowance: int, pairing: Pairing | None = None, old_index: RunIndex | None = None
    ) -> Markup:
        story = story_of(self._index, row, allowance, pairing.old_row(row.id) if pairing else None, old_index)
        return self.render("story.html", story=story, conditions=self._index.layouts[row.phase].checks)

    def _link(self, view: str, combination: int | None = None, **filters: object) -> str:
        """The overview is of the last phase, and so are its links unless they name another."""
        run = self._index.run
        query: dict[str, object] = {"view": view}
        if view == "rows" and run.last_phase > 1:
            query["phase"] = run.last_phase
        if combination is not None and len(run.summary.combinations) > 1:
            query["combination"] = self._index.readers[run.last_phase].names[combination]
        given = {
            name: str(value)[:TAG_CHARS] for name, value in (query | filters).items() if value is not None
        }
        return f"{self._address}?{urlencode(given, quote_via=quote, errors='replace')}"

    def _long_values(self) -> Iterator[tuple[str, list[tuple[str, wording.Marked]]]]:
        """The full text of each matrix value that was shortened, with what it does not share marked."""
        pairs = list(zip(self._summary.combinations, self._index.run.summary.combinations, strict=True))
        for name in pairs[0][0].matrix:
            full = {
                short.matrix[name]: text_of(whole.matrix.get(name)).text
                for short, whole in pairs
                if short.matrix[name] != whole.matrix.get(name)
            }
            if texts := list(full.values()):
                others = [texts[min(1, len(texts) - 1)], *texts[:1] * (len(texts) - 1)]
                yield (
                    name,
                    [
                        (short, wording.marked(other, own)[1])
                        for (short, own), other in zip(full.items(), others, strict=True)
                    ],
                )

    def _preview(self, row: ReadRow) -> str:
        """Of the input. Its longest text is most often the one that tells rows apart."""
        steps = self._index.layouts[row.phase].steps
        values = [value for name, value in row.cells.items() if name not in steps][:20]
        expected = [each.expected for each in row.labels.values()]
        values = [each for each in values if each not in expected] or values
        texts = [each for each in values if isinstance(each, str)] or list(map(as_text, values))
        texts.sort(key=lambda each: -len(each))
        return wording.line("  ·  ".join(each[:_PREVIEW_CHARS] for each in texts[:3]), _PREVIEW_CHARS)

    def _answers(self, rows: list[ReadRow]) -> list[list[tuple[str, str]]]:
        """For each of some rows that stand side by side: a few steps' names, and a part of their values."""
        first, steps = rows[-1], self._index.layouts[rows[-1].phase].steps
        shown = [step for step in steps if any(row.cells.get(step) is not None for row in rows)]
        shown.sort(key=lambda step: all(row.cells.get(step) == first.cells.get(step) for row in rows))
        answers: list[list[tuple[str, str]]] = [[] for _ in rows]
        for step in sorted(shown[:_PREVIEWED_STEPS], key=steps.index):
            texts = [_answer_text(row.cells.get(step)) for row in rows]
            for own, part in zip(answers, wording.from_first_difference(texts, _PREVIEW_CHARS), strict=True):
                own.append((step if len(shown) > 1 else "", part))
        return answers


def _answer_text(value: Any) -> str:
    """An object with one field is most often a label, which reads better without its braces."""
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
    return "" if value is None else text_of(value).text


def _token_counts(
    tokens: Mapping[str, Counter[tuple[int | None, int | None]]], side: int
) -> dict[str, Mapping[float, int]]:
    counts: dict[str, Counter[float]] = {name: Counter() for name in tokens}
    for name, pairs in tokens.items():
        for pair, rows in pairs.items():
            if (size := pair[side]) is not None:
                counts[name][size] += rows
    return dict(counts)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("forge.results.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters: list[Any] = [
        text.change_of,
        text.figure,
        text.label,
        text.left_out_of_cost,
        text.score_change_of,
        text.score_of,
        text.p_of,
    ]
    filters += [wording.check_rate, wording.dollars, wording.duration, wording.line, wording.number]
    filters += [wording.percent, wording.place, wording.visible, wording.wrapped, counted, as_text]
    environment.filters.update(
        {each.__name__: each for each in filters}, json=lambda value: json.encode(value).decode()
    )
    environment.globals.update(
        FLIPS=FLIPS,
        OUTCOMES=OUTCOMES,
        cause_name=cause_name,
        confusion_of=confusion_of,
        duration=wording.duration,
        marked=wording.marked,
        number=wording.number,
        tag=tag,
    )
    return environment
