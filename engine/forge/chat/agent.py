"""Agent mode: one run of a `uses: agent` step, with the user's message as its goal."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from forge.call.scope import CallScope
from forge.chat.progress import Progress, as_markdown
from forge.chat.records import Prompt
from forge.core.calls import Lineage
from forge.core.chat import Message
from forge.core.errors import Problem, UsageError
from forge.pipeline.config import Config
from forge.pipeline.document import Document
from forge.pipeline.load import compile_pipeline
from forge.runs.sessions import unstored_session
from forge.steps.context import Context, StepReplies

_SPECIALISTS = {
    "analyst": {"system": "You work out facts, figures and reasons, and say what you are unsure of."},
    "coder": {"system": "You write and review code that is correct and simple."},
    "writer": {"system": "You write clear, well-ordered prose."},
}
_ABOUT_ROWS = ("when", "for_each", "samples", "min_ok", "schema", "ensure")
_SHARED_SECTIONS = ("vars", "files", "defaults", "presets", "routes", "matrix")
_WORKERS = 16


class Agent:
    def __init__(self, config: Config, prompt: Prompt) -> None:
        """Raises UsageError if the step cannot run without an input row."""
        steps = config.section("steps")
        own = (step for step in steps.items() if step[1].get("uses") == "agent")
        self._name, given = next(own, ("agent", {"uses": "agent", "with": {"specialists": _SPECIALISTS}}))
        data = {key: config.section(key) for key in _SHARED_SECTIONS}
        data["defaults"] = {key: value for key, value in data["defaults"].items() if key not in _ABOUT_ROWS}
        data["matrix"] = {name: values[:1] for name, values in data["matrix"].items()}
        data["steps"] = {self._name: _for_chat(given, prompt)}
        document = Document(config.document.name, data, {})
        pipeline = compile_pipeline(replace(config, document=document), {})
        document.raise_problems()
        (variant,) = pipeline.variants
        self._names = pipeline.functions | pipeline.constants | variant.matrix
        used = {name for use in pipeline.uses for name in use.names}
        if missing := sorted(used - self._names.keys() - {"chat_goal", "chat_memories"}):
            message = f"the agent step '{self._name}' uses '{missing[0]}', which a chat does not have"
            raise UsageError(Problem(message, document.name, hint="Give it a value under 'vars'."))
        self._node = variant.steps[self._name].node
        self._settings = replace(config.settings, max_outage=0)
        self.record = StepReplies()

    async def answer(self, host: CallScope, messages: Sequence[Message], progress: Progress) -> str:
        memories = "".join(f"\n\n{each.content}" for each in messages if each.role == "system")
        *earlier, question = (each for each in messages if each.role != "system")
        goal = question.content
        if earlier:
            said = "\n\n".join(f"{each.role}: {each.content}" for each in earlier)
            goal += f"\n\nFor context, the conversation before this request:\n\n{said}"
        names = self._names | {"chat_goal": goal, "chat_memories": memories}
        scope = CallScope(host.service, self._settings, host.budget)
        with unstored_session(scope, {"chat": progress}, _WORKERS) as session:
            value = await self._node.run(Context(session, names, Lineage(self._name, 1), self.record))
        return as_markdown(value["answer"])


def _for_chat(step: dict[str, Any], prompt: Prompt) -> dict[str, Any]:
    """The user's words come in as values, so they are never read as a template."""

    def remembering(role: Any, **more: Any) -> Any:
        is_sound = isinstance(role, dict) and isinstance(role.get("system", ""), str)
        return more | role | {"system": role.get("system", "") + "{{ chat_memories }}"} if is_sound else role

    options = step.get("with", {}) | {"goal": "{{ chat_goal }}"}
    options["planner"] = remembering(options.get("planner", {}))
    if isinstance(specialists := options.get("specialists"), dict):
        options["specialists"] = {
            name: remembering(role, description=role.get("system", "")) if isinstance(role, dict) else role
            for name, role in specialists.items()
        }
    picked = {key: value for key, value in (("model", prompt.model), ("preset", prompt.preset)) if value}
    dropped = (*_ABOUT_ROWS, "complexity") if prompt.model else _ABOUT_ROWS
    return {key: value for key, value in step.items() if key not in dropped} | picked | {"with": options}
