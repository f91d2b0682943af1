"""Agent mode: one run of a `uses: agent` step with the user's message as its goal, as a chat shows it."""

from collections.abc import Sequence
from typing import Any

from msgspec import json
from msgspec.structs import replace

from forge.call.budget import UsageTotals
from forge.call.scope import CallScope
from forge.chat.events import Emit, Planned, Reasoning, Restarted, SpecialistEvent, Text, ThinkingEvent
from forge.core.calls import Lineage
from forge.core.chat import Message, Usage
from forge.core.errors import Problem, UsageError
from forge.core.events import RunEvent
from forge.pipeline.config import Config
from forge.pipeline.document import Document
from forge.pipeline.load import compile_pipeline
from forge.runs.sessions import unstored_session
from forge.steps.context import Context
from forge.steps.record import StepReplies
from forge.store.chat_records import ChatMessage, Prompt, Work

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
        self._totals = UsageTotals()

    async def answer(self, host: CallScope, messages: Sequence[Message], view: AgentView) -> str:
        memories = "".join(f"\n\n{each.content}" for each in messages if each.role == "system")
        *earlier, question = (each for each in messages if each.role != "system")
        goal = question.content
        if earlier:
            said = "\n\n".join(f"{each.role}: {each.content}" for each in earlier)
            goal += f"\n\nFor context, the conversation before this request:\n\n{said}"
        names = self._names | {"chat_goal": goal, "chat_memories": memories}
        scope = CallScope(host.service, self._settings, host.budget)
        self._totals = scope.usage
        with unstored_session(scope, {"chat": view, **host.service.tracers}, _WORKERS) as session:
            value = await self._node.run(Context(session, names, Lineage(self._name, 1), self.record))
        return _as_markdown(value["answer"])

    def usages(self) -> list[Usage | None]:
        """Those of replies that were cut or asked again too, which the record lacks."""
        if any(reply.usage is None for reply in self.record.replies):
            return [None]
        return [Usage(each.input_tokens, each.output_tokens) for each in self._totals.models.values()]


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


def _as_markdown(value: Any) -> str:
    return value if isinstance(value, str) else f"```json\n{json.format(json.encode(value)).decode()}\n```"


class AgentView:
    """An observer that puts an agent's events into its reply, and passes them on."""

    def __init__(self, reply: ChatMessage, emit: Emit) -> None:
        self._reply = reply
        self._emit = emit
        self._block: tuple[int, int, int] | None = None
        self._turn_start = 0
        self.is_answering = False

    def __call__(self, event: RunEvent) -> None:
        data, works = event.data, self._reply.work
        if plan := data.get("plan"):
            self._reply.plan = plan
            self._emit(Planned(plan))
        match event.type:
            case "specialist-thinking-started":
                works.append(Work(data["number"], data["specialist"]))
                self._change()
            case "specialist-thinking-update":
                self._think(data)
            case "specialist-response-completed":
                self._change(status="reviewing", content=_as_markdown(data["content"]))
            case "answer-update":
                self._answer(data)
            case "review-failed":
                self._change(status="thinking")
            case "step-completed":
                self._change(status="failed" if data["error"] else "completed")

    def end(self) -> None:
        if self._reply.work and self._reply.work[-1].status in ("thinking", "reviewing"):
            self._change(status="stopped")
        self._reply.stop_work()

    def _answer(self, data: dict[str, Any]) -> None:
        self.is_answering = True
        if data["restart"]:
            self._reply.content = self._reply.reasoning = ""
            self._emit(Restarted())
        if data["kind"] == "text":
            self._reply.content += data["text"]
            self._emit(Text(data["text"]))
        elif data["kind"] == "reasoning":
            self._reply.reasoning += data["text"]
            self._emit(Reasoning(data["text"]))

    def _change(self, **fields: Any) -> None:
        self._reply.work[-1] = replace(self._reply.work[-1], **fields)
        self._emit(SpecialistEvent(replace(self._reply.work[-1])))

    def _think(self, data: dict[str, Any]) -> None:
        block, text = (data["number"], data["turn"], data["block"]), data["text"]
        if self._block is None or block[:2] != self._block[:2]:
            self._turn_start = len(self._reply.work[-1].thinking)
        if data["restart"]:
            self._change(thinking=self._reply.work[-1].thinking[: self._turn_start])
        work = self._reply.work[-1]
        if block != self._block or data["restart"]:
            text = ("\n\n" if work.thinking else "") + (f"{data['tool']} " if data["tool"] else "") + text
        self._block = block
        work.thinking += text
        self._emit(ThinkingEvent(work.number, text))
