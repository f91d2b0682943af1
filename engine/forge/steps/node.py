"""A step in the graph, with its `when`, `for_each` and `samples`."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from forge.core import limits
from forge.core.calls import PHASE_SHIFT, FailedEarlier, Lineage, RunStopped, leaves_pending
from forge.core.errors import CallError, ErrorCode
from forge.core.values import digest
from forge.steps.concurrency import run_all
from forge.steps.context import Context
from forge.steps.record import StepReplies
from forge.templating.compiler import Expression
from forge.templating.values import SKIPPED, NeedsSkippedStep, plain, shown


def _sampled(lineage: Lineage, sample: int, place: int) -> Lineage:
    # The first sample is the plain step's reply, so adding `samples` reuses it.
    branch = (*lineage.branch, sample) if sample else lineage.branch
    return replace(lineage, branch=branch, sample=sample, position=lineage.position + place)


class Node(Struct, eq=False):
    name: str
    action: Callable[[Context], Awaitable[Any]]
    when: Expression | None = None
    for_each: Expression | None = None
    samples: int | None = None
    min_ok: int | None = None
    needs: frozenset[str] = frozenset()
    """The earlier steps that it names."""

    def run(self, context: Context) -> Awaitable[Any]:
        """Raises NeedsSkippedStep if it is skipped, and CallError if it fails."""
        when_is_per_item = self.for_each is not None and self.when is not None and "item" in self.when.names
        if self.when is not None and not when_is_per_item and not self.when(context.names):
            raise NeedsSkippedStep
        if self.for_each is None and self.samples is None:
            return self.action(context)
        return self._run_branches(context, self.when if when_is_per_item else None)

    async def _run_branches(self, context: Context, when: Expression | None) -> list[Any]:
        values = await self._fan_out(self._branches(context), when)
        if self.for_each is not None and self.samples is not None:
            items = (values[start : start + self.samples] for start in range(0, len(values), self.samples))
            return [None if samples[0] is SKIPPED else plain(samples) for samples in items]
        return [None if value is SKIPPED else value for value in values]

    def _branches(self, context: Context) -> list[Context]:
        branches = [context] if self.for_each is None else self._items(self.for_each, context)
        samples = self.samples or 1
        return [
            replace(branch, lineage=_sampled(branch.lineage, sample, item * samples + sample))
            for item, branch in enumerate(branches)
            for sample in range(samples)
        ]

    def _items(self, for_each: Expression, context: Context) -> list[Context]:
        items = for_each(context.names)
        if not isinstance(items, list):
            raise CallError(ErrorCode.TEMPLATE, f"for_each must give a list, not {shown(items)}")
        if (count := len(items) * (self.samples or 1)) > limits.FAN_OUT:
            message = f"for_each makes {count:,} calls for one row; the limit is {limits.FAN_OUT:,}"
            raise CallError(ErrorCode.STEP, f"{message}. Use input.explode.")
        # A null in a step's list is an item that was skipped or failed. No model should be asked about it.
        is_later_phase = context.lineage.position >> PHASE_SHIFT
        null = SKIPPED if for_each.names & self.needs or is_later_phase else None
        branches, seen = [], Counter[bytes]()
        for item in items:
            seen[mark := digest(item)] += 1
            names = {**context.names, "item": null if item is None else item}
            branches.append(
                replace(context, names=names, lineage=replace(context.lineage, branch=(mark, seen[mark])))
            )
        return branches

    async def _fan_out(self, branches: list[Context], when: Expression | None) -> list[Any]:
        """A value for each branch: SKIPPED if it did not run, and None if it failed within `min_ok`."""
        values: list[Any] = [SKIPPED] * len(branches)
        errors: dict[int, CallError] = {}
        lacks_a_step = False

        async def run_branch(place: int, may_fail: bool) -> None:
            nonlocal lacks_a_step
            branch = branches[place] = replace(branches[place], record=StepReplies(), may_fail=may_fail)
            errors.pop(place, None)
            try:
                if when is None or when(branch.names):
                    values[place] = await self.action(branch)
            except NeedsSkippedStep:
                lacks_a_step |= branches[place].names.get("item") is not SKIPPED
            except CallError as error:
                values[place], errors[place] = None, error

        if not branches:
            return []
        record, limit = branches[0].record, branches[0].session.limit
        try:
            first_try = partial(run_branch, may_fail=self.min_ok is not None)
            await run_all(iter(range(len(branches))), first_try, limit)
            # A failure that `min_ok` covers is settled, and is not paid for again.
            short = [place for failed, _ in self._shortfalls(values, errors) for place in failed]
            if again := [place for place in short if isinstance(errors[place], FailedEarlier)]:
                await run_all(iter(again), partial(run_branch, may_fail=False), limit)
        finally:
            for branch in branches:
                if branch.record is not record:
                    record.add(branch.record)
        if errors:
            self._raise_unless_enough(values, errors)
        if lacks_a_step and all(value is SKIPPED for value in values):
            raise NeedsSkippedStep
        return values

    def _raise_unless_enough(self, values: list[Any], errors: dict[int, CallError]) -> None:
        for error in sorted(errors.values(), key=lambda error: not isinstance(error, RunStopped)):
            if leaves_pending(error):
                raise error
        for failed, ran in self._shortfalls(values, errors):
            item, sample = divmod(failed[0], self.samples or 1)
            where = [f"item {item + 1}"] if self.for_each else []
            where += [f"sample {sample + 1}"] if self.samples else []
            error = errors[failed[0]]
            raise CallError(error.code, f"{len(failed)} of {ran} failed; {', '.join(where)}: {error.message}")

    def _shortfalls(self, values: list[Any], errors: dict[int, CallError]) -> Iterator[tuple[list[int], int]]:
        """Where too few succeeded: those that failed, and how many ran. Each item's samples count apart."""
        size = self.samples or len(values)
        for start in range(0, len(values), size) if errors else ():
            ran = [place for place in range(start, start + size) if values[place] is not SKIPPED]
            failed = [place for place in ran if place in errors]
            if failed and (self.min_ok is None or len(ran) - len(failed) < self.min_ok):
                yield failed, len(ran)
