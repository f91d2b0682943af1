"""Figures as phrases of one line, in which data is printable."""

import zlib
from collections.abc import Iterator
from typing import Any

from forge.core.summary import Cause, CheckResult, Combination, Comparison, Flip, Overlap, Rate, Summary
from forge.core.text import counted, one_line
from forge.templating.values import as_text


def label(matrix: dict[str, Any]) -> str:
    return ", ".join(f"{one_line(name)}={_shortened(as_text(value))}" for name, value in matrix.items())


def _shortened(text: str) -> str:
    """Long prompts that start alike must not look the same."""
    short = one_line(text, 60)
    return short if short == text else f"{short} #{zlib.crc32(text.encode()) & 0xFFFF:04x}"


def in_combination(matrix: dict[str, Any]) -> str:
    return f" ({label(matrix)})" if matrix else ""


def _measured(rate: Rate) -> str:
    if rate.rate is None:
        return "no row"
    low, high = rate.interval
    fallback = f", {rate.fallback_share:.1%} by a fallback" if rate.by_fallback else ""
    figures = f"{rate.passed:,} of {rate.checked:,}, 95% interval {low:.1%} to {high:.1%}{fallback}"
    return f"{rate.rate:.1%} ({figures})"


def rate_of(check: CheckResult) -> str:
    return f"{_measured(check)}; needs {check.min_rate * 100:g}%" if check.checked else "it checked no row"


def change_of(comparison: Comparison) -> str:
    rates = f"from {_measured(comparison.old)} to {_measured(comparison.new)}"
    if (drop := comparison.drop) is None:
        return f"nothing to compare, {rates}"
    change = f"{'fell' if drop > 0 else 'rose'} {abs(drop) * 100:.3g} points" if drop else "level"
    flips = f"{comparison.broke:,} broke, {comparison.fixed:,} fixed"
    if comparison.unchecked:
        flips += f"; {counted(comparison.unchecked, 'row')} no longer checked, counted as missed"
    allowed = "by chance" if comparison.max_drop == "chance" else f"{comparison.max_drop * 100:g} points"
    return f"{change}, {rates}; {flips}; may fall {allowed}"


def flip_of(flip: Flip, what: str = "") -> str:
    was = f" (was row {flip.old_row})" if flip.old_row != flip.row else ""
    return f"{'Fixed' if flip.passes else 'Broke'}{what}: row {flip.row}{was}, {flip.label}".removesuffix(
        ", "
    )


def flip_lines(flips: list[Flip], flipped: int, most: int) -> Iterator[str]:
    yield from map(flip_of, flips[:most])
    if rest := flipped - len(flips[:most]):
        yield f"{counted(rest, 'more row')} flipped; `forge diff` lists them all"


def overlap_of(overlap: Overlap) -> str:
    others = {
        "only in the baseline": overlap.only_old,
        "not in it": overlap.only_new,
        "left out as unanswered": overlap.unanswered,
    }
    rest = "".join(f", {count:,} {words}" for words, count in others.items() if count)
    return f"Baseline {one_line(overlap.path)}: {counted(overlap.matched, 'row')} compared{rest}"


def shard_lines(summary: Summary) -> Iterator[str]:
    if shard := summary.shard:
        yield (
            f"Shard {shard.index}/{shard.count} has {shard.rows:,} of {counted(shard.of_rows, 'input row')}."
            " Check rates, the baseline and exports are left to forge merge."
        )
        if shard.limits:
            yield f"Its part of the limits: {one_line('; '.join(shard.limits), 2000)}"


def selection_lines(summary: Summary) -> Iterator[str]:
    if (chosen := summary.selection) is None:
        return
    share = f"{chosen.rows:,} of {counted(chosen.of_rows or 0, 'input row')}, drawn with seed {chosen.seed}"
    if chosen.by == "limit":
        yield f"The gates saw only the first {counted(chosen.rows, 'row')}; --sample draws from them all."
    elif chosen.by == "sample":
        yield f"A sample of {share}."
    elif chosen.stopped_early and summary.has_too_many_failures:
        yield f"Stopped early after {share}: too many of them failed."
    elif chosen.stopped_early:
        yield f"Stopped early after {share}: all rows would give this verdict at least 99 times in 100."
    elif summary.is_complete:
        yield f"The verdict took all {counted(chosen.rows, 'input row')}."
    if chosen.need_every_row and not chosen.stopped_early:
        yield every_row_note(chosen.need_every_row)


def every_row_note(gates: list[str]) -> str:
    return f"To pass, the run needs every row for: {one_line(', '.join(gates), 2000)}"


def cause_of(cause: Cause) -> str:
    where = f" in {one_line(cause.step)}" if cause.step else ""
    rows = counted(cause.rows, "row")
    return f"{one_line(cause.code)}{where}, {rows}. Row {cause.first_row}: {one_line(cause.message)}"


def tool_error_lines(summary: Summary) -> Iterator[str]:
    if errors := summary.tool_errors:
        first = f"Row {errors.first_row}, {one_line(errors.step)}: {one_line(errors.message)}"
        yield f"A tool failed in {counted(errors.rows, 'row')}; the next run tries it again. {first}"


def statuses(counts: Summary | Combination) -> str:
    others = [f", {count:,} {word}" for word in ("failed", "pending") if (count := getattr(counts, word))]
    return f"{counts.ok:,} ok{''.join(others)}"


def spending(summary: Summary) -> str:
    models = summary.models.values()
    text = f"{counted(summary.calls, 'call')}, {counted(summary.reused, 'reply', 'replies')} reused"
    if tokens_in := sum(each.input_tokens for each in models):
        text += f"; {tokens_in:,} tokens in, {sum(each.output_tokens for each in models):,} out"
    if usd := sum(each.usd or 0 for each in models):
        unpriced = any(each.usd is None and each.calls > each.failed_calls for each in models)
        text += f"; ${usd:,.4f}{' on the models that have a price' if unpriced else ''}"
    return text
