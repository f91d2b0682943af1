"""Plans, requests and replies as lines of text."""

from collections.abc import Iterable, Iterator

import msgspec

from forge.call.routing import Pools
from forge.core.chat import Message, Request, Usage
from forge.core.settings import Settings
from forge.core.text import counted, loggable, printable
from forge.runs.plan.guesses import LIST_LENGTH
from forge.runs.plan.planner import Planner, StepPlan

_NOT_SETTINGS = ("messages", "optional", "shared_prefix")


def plan_lines(last: Planner) -> Iterator[str]:
    planners, count = [*last.earlier, last], len(last.replay.job.phases)
    if last.replay.cut_off_by:
        planners.pop()
    for number, planner in enumerate(planners, 1):
        if count > 1:
            yield f"Phase {number} of {count}"
        for key in planner.skipped:
            yield f"`{key}` reads answers that are not stored yet, so it is taken to drop no row."
        if planner.lacks_rows:
            yield "These figures may be off: some rows of an earlier phase could not be followed."
        yield from _phase_lines(planner)
        yield from [""] * (count > 1)
    if last.replay.cut_off_by:
        yield f"The plan ends here, as the next phase could not be followed:\n{last.replay.cut_off_by}"
    if count > 1:
        yield from _figures(
            [("all phases", [(each, name) for each in planners for name in _asking(each)])], last
        )
    yield from _run_caveats(planners)


def _asking(planner: Planner) -> list[str]:
    return [name for name, step in planner.job.pipeline.variants[0].steps.items() if step.askers]


def _phase_lines(planner: Planner) -> Iterator[str]:
    job = planner.job
    plans = {name: planner.steps[name] for name in job.pipeline.step_names}
    rows = (
        f"{'about ' * bool(planner.guessed_columns or planner.may_have_other_rows)}{counted(job.size, 'row')}"
    )
    if len(job.graphs) > 1 and not job.binding.phase:
        rows += f" ({job.checked_input.count:,} for each of {len(job.graphs)} combinations)"
    yield f"{counted(len(plans), 'step')}, {rows}"
    yield ""
    for name in plans:
        yield from _step(planner, name)
    for name, plan in plans.items():
        if plan.first_request:
            yield from ("", f"The request of {name} for row {plan.first_request[0]}")
            yield from request_lines(plan.first_request[1])
    yield ""
    asking = [(planner, name) for name in _asking(planner)]
    totals = {name: [(planner, name)] for _, name in asking}
    yield from _figures([*totals.items(), ("total", asking)], None if planner.replay.job.later else planner)
    yield ""
    for name, plan in plans.items():
        for (code, is_estimate), failures in plan.failures.items():
            verb = "overflow" if code == "OVERFLOW" else f"fail with {code}"
            verb = f"{'may' if is_estimate or planner.may_have_other_rows else 'would'} {verb}"
            rows = ", ".join(map(str, failures.rows)) + ", …" * (failures.last_row > failures.rows[-1])
            yield f"{name}: {counted(failures.count, 'row')} {verb}: {rows}\n{failures.message}"
    yield from _caveats(planner, plans)


def _step(planner: Planner, name: str) -> Iterator[str]:
    variants = [variant.steps[name] for variant in planner.job.pipeline.variants]
    step, node = variants[0], variants[0].node
    yield f"{name} ({step.kind})" + (f" <- {', '.join(sorted(node.needs))}" if node.needs else "")
    for key, expression in (("when", node.when), ("for_each", node.for_each)):
        if expression is not None:
            yield f"  {key}: {' '.join(expression.source.split())}"
    if node.samples:
        yield f"  samples: {', '.join(dict.fromkeys(str(each.node.samples) for each in variants))}"
    for route in dict.fromkeys(route for each in variants for _, routes in each.askers for route in routes):
        resolved = planner.replay.resolve(route)
        yield f"  route: {_chain(resolved.pools)}"
        for model, pools in resolved.overflow.items():
            if pools:
                yield f"    if too long for {model}: {_chain(pools)}"


def _chain(pools: Pools) -> str:
    return ", then ".join(
        " or ".join(f"{backend.model} on {backend.endpoint.id}" for backend in pool) for pool in pools
    )


def _figures(totals: list[tuple[str, list[tuple[Planner, str]]]], budgeted: Planner | None) -> Iterator[str]:
    """A line for each title and its steps. The last is held against the budget of `budgeted`."""
    rows = [["step", "calls needed", "stored", "tokens in", "tokens out", "cost"]]
    for title, steps in totals:
        plans = [planner.steps[name] for planner, name in steps]
        calls = tokens_in = tokens_out = 0
        usd, has_unpriced = 0.0, False
        for plan in plans:
            for (_, price), spending in plan.models.items():
                usage = Usage(spending.input_tokens, spending.calls * plan.reply_tokens)
                calls += spending.calls
                tokens_in += usage.input_tokens
                tokens_out += usage.output_tokens
                usd += price.of(usage) if price else 0
                has_unpriced |= price is None
        is_partial = any(_leaves_calls_out(planner, name) for planner, name in steps)
        about = "about " * any(_is_estimate(planner, name) for planner, name in steps)
        cost = "unknown" if has_unpriced and not usd else f"${usd:,.4f}{'+' * (has_unpriced or is_partial)}"
        stored = sum(plan.stored for plan in plans)
        rows.append(
            [
                title,
                f"{about}{calls:,}{'+' * is_partial}",
                f"{stored:,}",
                f"{tokens_in:,}",
                f"{tokens_out:,}",
                cost,
            ]
        )
    yield from table(rows)
    ceilings = budgeted and budgeted.job.pipeline.ceilings
    for name, figure in (("calls", calls), ("tokens", tokens_in + tokens_out), ("usd", usd)):
        if (ceiling := getattr(ceilings, name, None)) is not None and figure > ceiling:
            yield f"That is more than budget.{name}, {ceiling:,}, so the run may stop early."


def _is_estimate(planner: Planner, name: str) -> bool:
    return bool(planner.steps[name].estimated_calls) or planner.may_have_other_rows


def _leaves_calls_out(planner: Planner, name: str) -> bool:
    return bool(name in planner.cut_short or planner.replay.cut_off_by or planner.lacks_rows)


def _caveats(planner: Planner, plans: dict[str, StepPlan]) -> Iterator[str]:
    steps = planner.job.pipeline.variants[0].steps
    for name, plan in plans.items():
        if steps[name].revision is not None:
            missing = counted(planner.cut_short.get(name, 0), "row")
            yield f"{name}: {counted(plan.stored, 'result')} stored; a run would do the work for {missing}."
        elif steps[name].apps:
            yield f"{name}: it has no revision, so a run calls the app for every row. A plan calls no app."
        elif name in (left_out := planner.replay.left_out[planner.job.binding.phase]):
            yield f"{name}: a {left_out[name]} step is run only with --run-code."
        elif name in planner.cut_short and steps[name].askers:
            rows = counted(planner.cut_short[name], "row")
            bound = "" if _is_estimate(planner, name) else "a lower bound. "
            yield f"{name}: {bound}{rows} could not be followed to its end."
        if plan.doubtful_error:
            yield f"{name}: it failed on made-up answers, and may in a run too:\n{plan.doubtful_error}"
        if plan.estimated_calls:
            yield f"{name}: an estimate. {plan.estimated_calls:,} of its calls follow answers not yet stored."
        if plan.texts:
            yield f"{name}: {counted(plan.texts, 'text')} would be sent, many to a call."
        if plan.calls and plan.reply_tokens:
            basis = "its max_tokens" if plan.max_tokens else "a guess, as it has no max_tokens"
            basis = "the mean of those stored" if plan.stored_with_usage else basis
            yield f"{name}: a reply is taken to be {counted(plan.reply_tokens, 'token')}, {basis}."


def _run_caveats(planners: list[Planner]) -> Iterator[str]:
    planner, plans = planners[0], [plan for each in planners for plan in each.steps.values()]
    if any(plan.estimated_calls for plan in plans):
        yield f"A `when` on such an answer is taken to hold, and a list in it to have {LIST_LENGTH} items."
    models = {each for plan in plans for each in plan.models}
    if unpriced := sorted(model for model, price in models if price is None):
        yield f"The cost leaves out {', '.join(unpriced)}: no price is set."
    for endpoint, error in planner.targets.unreached.items():
        yield f"{endpoint} gave no listing:\n{error}"
    if unknown := sorted(planner.targets.unknown_windows):
        yield f"Overflow was not checked for {', '.join(unknown)}: the window is unknown. Set context_window."
    if models:
        yield "Tokens and cost are estimates. Retries, repairs and tool turns would add calls."


def safe_lines(lines: Iterable[str], settings: Settings) -> Iterator[str]:
    """Without keys or control characters. What follows a line's first break is data, and is quoted.

    So no data starts a line, where it could pass for forge's own words or for a CI runner's command.
    """
    for line in lines:
        text = printable(settings.scrub(line)).encode(errors="replace").decode()
        first, *quoted = text.splitlines() or [""]
        yield loggable(first)
        indent = " " * (len(first) - len(first.lstrip()))
        yield from (loggable(f"{indent}| {each}") for each in quoted)


def request_lines(request: Request, already_shown: int = 0) -> Iterator[str]:
    if not already_shown:
        for name, value in msgspec.to_builtins(msgspec.structs.replace(request, messages=())).items():
            if name not in _NOT_SETTINGS and not (request.purpose and name == "max_tokens"):
                yield f"  {name}: {msgspec.json.encode(value).decode()}"
    for message in request.messages[already_shown:]:
        yield from message_lines(message)


def message_lines(message: Message) -> Iterator[str]:
    for thought in message.thoughts:
        if thought.text:
            yield f"  reasoning:\n{thought.text}"
    if message.content or not message.tool_calls:
        role = (
            ("tool error" if message.is_error else "tool result") if message.role == "tool" else message.role
        )
        yield f"  {role}:\n{message.content}"
    for image in message.images:
        yield f"  image: {image.media_type}, {len(image.data):,} bytes"
    for call in message.tool_calls:
        yield f"  tool call:\n{call.name} {call.arguments}"


def table(rows: list[list[str]]) -> Iterator[str]:
    """Names on the left, figures on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:], strict=True)]).rstrip()
