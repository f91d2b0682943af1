"""The plan, and what the planner and the specialists are asked about it.

Rewording a prompt retires users' stored replies.
"""

from typing import Any, Literal

from msgspec import Struct

from forge_plugins.filters.common import as_text

# The plan and what its steps make, as they appear in the output and in events.

Status = Literal["pending", "running", "completed", "failed"]


class SubStep(Struct):
    title: str
    status: Status = "pending"


class PlanStep(Struct):
    number: int
    title: str
    specialist: str
    sub_steps: list[SubStep]
    status: Status = "pending"

    def mark(self, status: Status) -> None:
        self.status = status
        for each in self.sub_steps:
            each.status = status


class Plan(Struct):
    title: str
    overview: str
    steps: list[PlanStep]
    status: Status = "running"


class Artifact(Struct):
    number: int
    title: str
    specialist: str
    content: Any


def plan_from(reply: dict[str, Any]) -> Plan:
    """Statuses are forge's to set, so the planner is never asked for them."""
    steps = [
        PlanStep(number, step["title"], step["specialist"], [SubStep(each) for each in step["sub_steps"]])
        for number, step in enumerate(reply["steps"], 1)
    ]
    return Plan(reply["title"], reply["overview"], steps)


# The schemas and the prompts.

_MOST_SUB_STEPS = 5


def _text(longest: int) -> dict[str, Any]:
    """Bounded, so that a grammar stops a weak model from rambling on to its token limit."""
    return {"type": "string", "minLength": 1, "maxLength": longest}


def _list(items: dict[str, Any], most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": most}


def _object(**fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


# No reason is asked for: room for one leads a small model to fail good results.
VERDICT_SCHEMA = _object(verdict={"type": "string", "enum": ["completed", "failed"]})


def plan_schema(specialists: list[str], max_steps: int) -> dict[str, Any]:
    step = _object(
        title=_text(120),
        specialist={"type": "string", "enum": specialists},
        sub_steps=_list(_text(300), _MOST_SUB_STEPS),
    )
    return _object(title=_text(120), overview=_text(500), steps=_list(step, max_steps))


def roster_line(name: str, description: str, tools: list[str]) -> str:
    return f"- {name}: {description.strip()}" + (f" (tools: {', '.join(tools)})" if tools else "")


def planning(goal: str, roster: list[str], max_steps: int) -> str:
    """It shows no example plan, since a small model copies one in place of planning."""
    return _joined(
        f"Goal: {goal}",
        "\n".join(["Specialists:", *roster]),
        f"Write a plan for the goal, with as few steps as will do and at most {max_steps}. Steps run in "
        "order, and each sees the results of those before it. Give each step to one specialist, with short "
        "sub-steps that say what to do. Do not do the work yourself.",
    )


def assignment(goal: str, step: PlanStep, artifacts: list[Artifact], has_tools: bool) -> str:
    """It offers no way to give up, since a small model takes it."""
    part = f"Your part ({step.title}): {'; '.join(each.title for each in step.sub_steps)}"
    if has_tools:
        return _joined(
            *_facts(artifacts), part, f"Look up what you need with your tools. The request:\n{goal}"
        )
    # Asked a question outright, a small model says that it cannot know, though the facts are there.
    return _joined(
        f"The request: {goal}", part, *_facts(artifacts), "Write your part now, with any figures above."
    )


def review(step: PlanStep, content: Any) -> str:
    """It leaves out the goal and the sub-steps, against which a small model fails every result."""
    return _joined(
        "Review this reply from a specialist. The verdict is completed if the reply gives information or a "
        "piece of work, however short. It is failed only if the reply apologises, refuses, reports an "
        "error or asks for information instead.",
        f"The task: {step.title}",
        f"The reply:\n{as_text(content)}",
    )


def conclusion(goal: str, artifacts: list[Artifact]) -> str:
    """It does not say "goal", which a small model then restates in place of meeting it."""
    return _joined(
        f"The request: {goal}", *_facts(artifacts), "Turn these facts into the final reply to the request."
    )


def _facts(artifacts: list[Artifact]) -> list[str]:
    return ["Facts found so far:", *(as_text(each.content) for each in artifacts)] if artifacts else []


def _joined(*paragraphs: str) -> str:
    return "\n\n".join(paragraphs)
