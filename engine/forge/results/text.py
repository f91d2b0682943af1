"""Figures as phrases of one line, in which data is printable."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

from forge.core.figures import ALPHA, CheckResult, Comparison, Flip, Overlap, Rate, ScoreChange, ScoreResult
from forge.core.summary import Cause, Combination, Summary
from forge.core.text import counted, one_line
from forge.core.values import canonical_json
from forge.templating.values import as_text


def label(matrix: dict[str, Any]) -> str:
    return ", ".join(f"{one_line(name)}={_shortened(as_text(value))}" for name, value in matrix.items())


def _shortened(text: str) -> str:
    """Long prompts that start alike must not look the same."""
    short = one_line(text, 60)
    return short if short == text else f"{short} #{zlib.crc32(text.encode()) & 0xFFFF:04x}"


def combination_finder(matrices: list[dict[str, Any]]) -> Callable[[dict[str, Any]], int]:
    """From a row's `_forge.matrix` to its index. They are compared as JSON, where true is not 1."""
    if len(matrices) == 1:
        return lambda _: 0
    indexes = {canonical_json(matrix): index for index, matrix in enumerate(matrices)}
    return lambda matrix: indexes[canonical_json(matrix)]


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
    return f"{change}, {rates}; {flips}; {_allowance(comparison, True)}"


def _number(value: float) -> str:
    if abs(value) >= 1000 or value == round(value):
        return f"{value + 0.0:,.0f}" if abs(value) < 1e15 else f"{value:.4g}"
    return f"{value:.3g}" if abs(value) < 1 else f"{value:.4g}"


def figure(value: float | None, is_share: bool) -> str:
    return "none" if value is None else f"{value:.1%}" if is_share else _number(value)


def amount(difference: float, is_share: bool) -> str:
    return f"{difference * 100:.3g} points" if is_share else _number(difference)


def signed(difference: float, is_share: bool, *, unit: bool = True) -> str:
    text = f"{'+' if difference > 0 else '-' if difference else ''}{amount(abs(difference), is_share)}"
    return text if unit else text.removesuffix(" points")


def p_of(p: float) -> str:
    """Just above 0.05 must not look like 0.05, which counts as real."""
    return "< 0.0001" if p < 0.0001 else f"{p:.4g}" if 0.05 < p < 0.051 else f"{p:.2g}"


def _p_is(p: float) -> str:
    return f"p {p_of(p)}" if p < 0.0001 else f"p = {p_of(p)}"


def _allowance(change: Comparison | ScoreChange, is_share: bool, worse: str = "fall") -> str:
    """How sure the change is, and what the gate allows."""
    parts = []
    if change.interval and change.p is not None and change.interval != (0, 0):
        ends = " to ".join(signed(end, is_share, unit=False) for end in change.interval)
        parts.append(f"the change's 95% interval is {ends}, {_p_is(change.p)}")
    if change.max_drop == "chance":
        if change.p_worse is not None and change.p_worse <= ALPHA:
            parts.append(f"chance does not explain the {worse} (one-sided {_p_is(change.p_worse)})")
        else:
            parts.append(f"may {worse} by chance")
        if change.detectable is None:
            parts.append(f"these rows could show no {worse}")
        elif change.detectable:
            parts.append(f"these rows could show a {worse} of {amount(change.detectable, is_share)}")
        else:
            parts.append(f"these rows could show any steady {worse}")
    elif change.max_drop is not None:
        parts.append(f"may {worse} {amount(change.max_drop, is_share)}")
        if not change.held and (change.drop or 0) > change.max_drop and change.p is not None:
            outcome = "would allow it" if change.p / 2 > ALPHA else "allows only what chance explains"
            parts.append(f"`max_drop: chance` {outcome}")
    return "; ".join(parts)


def score_of(score: ScoreResult) -> str:
    if score.error:
        return score.error
    details = [counted(score.n, "row")]
    if score.missing:
        details.append(f"{score.missing:,} missing" + (f" where {score.may_miss:,} may be" * score.is_gate))
    if score.interval:
        details.append(f"95% interval {' to '.join(figure(end, score.is_share) for end in score.interval)}")
    parts = [f"{one_line(score.aggregate)} {figure(score.value, score.is_share)} ({', '.join(details)})"]
    if others := {name: value for name, value in score.figures.items() if name != score.aggregate}:
        parts.append(", ".join(f"{name} {figure(each, name == 'accuracy')}" for name, each in others.items()))
    limits = [
        f"{words} {limit * 100:g}%" if score.is_share else f"{words} {limit:g}"
        for words, limit in (("at least", score.min), ("at most", score.max))
        if limit is not None
    ]
    if limits:
        parts.append(f"needs {' and '.join(limits)}")
    if score.highest not in (None, score.value):
        parts.append(f"{figure(score.highest, score.is_share)} if the failed rows were true")
    if score.max_drop is not None and score.baseline is None:
        parts.append("max_drop is not checked without --baseline")
    return "; ".join(parts)


def slice_lines(score: ScoreResult, most: int) -> Iterator[str]:
    """Where there are too many to list, the worst."""
    for source, slices in score.by.items():
        listed = list(slices.items())
        if rest := max(0, len(listed) - most):
            sign = -1 if score.min is None and score.max is not None else 1
            listed = sorted(listed, key=lambda pair: sign * (pair[1].value or 0))[:most]
        cells = [
            f"{one_line(name, 40)} {figure(each.value, score.is_share)} ({each.n:,})" for name, each in listed
        ]
        yield f"by {one_line(source)}: {', '.join(cells)}" + f", and {rest:,} that are no worse" * bool(rest)


def score_change_of(change: ScoreChange) -> str:
    if change.old is None or change.new is None:
        return change.error or "nothing to compare"
    rise, is_share = change.new - change.old, change.is_share
    moved = f"{'rose' if rise > 0 else 'fell'} {amount(abs(rise), is_share)}" if change.drop else "level"
    figures = f"from {figure(change.old, is_share)} to {figure(change.new, is_share)}"
    parts = [f"{moved}, {figures} on {counted(change.n, 'row')}"]
    if change.broke or change.fixed:
        parts.append(f"{change.broke:,} broke, {change.fixed:,} fixed")
    if change.missing:
        parts.append(
            f"{change.missing:,} now missing" + f" where {change.may_miss:,} may be" * change.is_gate
        )
    parts += [_allowance(change, is_share, "rise" if change.lower_is_better else "fall"), change.error or ""]
    return "; ".join(filter(None, parts))


def cost_of(combination: Combination) -> str:
    """Reused replies count, so that it does not depend on which combination ran first."""
    parts = []
    if combination.usd is not None:
        parts.append(f"${combination.usd:,.4f}{' and some unpriced' * combination.unpriced}")
    if combination.input_tokens or combination.output_tokens:
        parts.append(f"{combination.input_tokens:,} tokens in, {combination.output_tokens:,} out")
    if parts and combination.uncounted:
        parts.append(left_out_of_cost(combination))
    return ", ".join(parts)


def left_out_of_cost(combination: Combination) -> str:
    return f"not counting {one_line(' and '.join(combination.uncounted))}" if combination.uncounted else ""


def flip_of(flip: Flip, what: str = "") -> str:
    was = f" (was row {flip.old_row})" if flip.old_row != flip.row else ""
    return f"{'Fixed' if flip.passes else 'Broke'}{what}: row {flip.row}{was}, {flip.label}".removesuffix(
        ", "
    )


def answer_lines(flip: Flip) -> Iterator[str]:
    for step, old, new in flip.answers:
        yield f"  {step} was: {old}"
        yield f"  {step} now: {new}"


def flip_lines(flips: list[Flip], flipped: int, most: int) -> Iterator[str]:
    for flip in flips[:most]:
        yield flip_of(flip)
        yield from answer_lines(flip)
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
            " Check rates, scores, the baseline and exports are left to forge merge."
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
