"""Seeded jobs that mix forge's features, and a model and an app whose replies follow from the request."""

import json
import random
import re
import zlib
from collections import Counter
from dataclasses import dataclass, field

from forge.testing import Answer, Failure, ToolCall, fake_vector

MODELS = ["writer", "second", "grader", "embedder", "ranker"]
WORDS = ["bell", "tyre", "chain", "café", "中文", "lamp", "saddle", "pump"]
REFUSED, CUT = "gravel", "rust"
"""A request with one of these words fails."""
LONG = "saddle saddle"
"""A request with these words is too long for the first model."""
TOOLS = """
import forge

@forge.hookimpl
def forge_tools():
    return {"look": look}

def look(topic: str) -> str:
    "Look a topic up."
    return f"notes on {topic}"

def shout(text):
    return text.upper()
"""
SCHEMA = {
    "type": "object",
    "properties": {
        "label": {"enum": ["red", "green"]},
        "good": {"type": "boolean"},
        "parts": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["label", "good", "parts"],
}
FIRST_KINDS = ["prompt", "schema", "for_each", "samples", "turns", "tools", "python", "twin"]
"""Those that release 0.1.0 had."""
KINDS = [*FIRST_KINDS, "judge", "reduce", "embed", "retrieve", "http"]


@dataclass
class Names:
    """The expressions that a step could use, by what they give."""

    texts: list = field(default_factory=list)
    lists: list = field(default_factory=list)
    flags: list = field(default_factory=list)
    labels: list = field(default_factory=list)
    numbers: list = field(default_factory=list)
    vectors: list = field(default_factory=list)


class Job:
    """A step's name is a tag such as `s3`, which starts its prompts. A twin, `s3_twin`, asks the same."""

    def __init__(self, seed, *, first_release=False):
        self._chance = chance = random.Random(seed)
        self._is_old = first_release
        self._tags = (f"s{number}" for number in range(1, 100))
        self._can_fail = chance.random() < 0.3
        self._names = Names(["text", "kind"], ["tags"], ["n > 1", "n is even"], ["kind"], ["n"])
        rows = [self._row(number) for number in range(chance.randint(4, 9))]
        self.pipeline = {"input": {"path": "rows.jsonl"}, "output": "out/rows.jsonl", "plugins": ["tools.py"]}
        if chance.random() < 0.5:
            rows = [{"id": f"r{number}"} | row for number, row in enumerate(rows)]
            self.pipeline["input"]["key"] = "id"
        else:
            rows += chance.choices(rows, k=2)
            if not first_release and chance.random() < 0.4:
                self.pipeline["input"] |= self._reshaping()
        corpus = [{"text": self._words(3)} for _ in range(6)]
        self._files = {"rows.jsonl": _lines(rows), "corpus.jsonl": _lines(corpus), "tools.py": TOOLS}
        self._axis = chance.choice([None, None, "tone", "who"])
        if self._axis:
            self.pipeline["matrix"] = {self._axis: MODELS[:2] if self._axis == "who" else ["calm", "blunt"]}
        self.pipeline |= self._phase(1, chance.randint(2, 4))
        if later := 0 if first_release else chance.choice([0, 0, 1, 1, 2]):
            self.pipeline["then"] = [
                {"input": self._reshaping()} | self._phase(number, chance.randint(1, 3))
                for number in range(2, later + 2)
            ]
        self.pipeline["max_failed_rows"] = chance.choice([0, "70%", "70%", "70%"])
        self.pipeline["models"] = {name: {"price": 2, "context_window": 8000} for name in MODELS}
        self.pipeline["models"]["writer"]["on_overflow"] = ["second"]
        self.pipeline["defaults"] = {"max_tokens": 200}

    def write(self, folder, model_url, app_url=None, **keys):
        endpoints = {"main": {"url": model_url, "model": "writer", "models": MODELS}}
        if app_url:
            endpoints["app"] = {"url": app_url, "api": "http"}
        text = json.dumps({"endpoints": endpoints} | self.pipeline | keys, indent=1, ensure_ascii=False)
        folder.mkdir(exist_ok=True)
        for name, content in (self._files | {"pipeline.yaml": text}).items():
            (folder / name).write_text(content, "utf-8")
        return folder / "pipeline.yaml"

    def _words(self, count):
        return " ".join(self._chance.choices(WORDS, k=count))

    def _row(self, number):
        chance = self._chance
        fault = f" {chance.choice([REFUSED, CUT])}" * (self._can_fail and number % 4 == 1)
        fault = fault or f" {LONG}" * (chance.random() < 0.1)
        tags = chance.choices(WORDS[:4], k=chance.choice([0, 1, 2, 3, 5]))
        tags += [chance.choice([REFUSED, CUT])] * (self._can_fail and number % 4 == 2)
        return {
            "text": self._words(2) + fault,
            "kind": chance.choice(["red", "green"]),
            "n": number,
            "tags": tags,
        }

    def _pick(self, expressions):
        """Later ones are likelier, so that steps form chains."""
        return self._chance.choices(expressions, range(1, len(expressions) + 1))[0]

    def _reshaping(self):
        chance, names, keys = self._chance, self._names, {}
        if chance.random() < 0.3:
            column = f"piece_{next(self._tags)}"
            keys["explode"] = {column: self._pick(names.lists)}
            names.texts.append(column)
        elif chance.random() < 0.3:
            keys["where"] = self._pick(names.flags)
        if names.vectors and chance.random() < 0.6:
            keys["unique"] = {"by": self._pick(names.vectors), "similar": 0.8}
        elif chance.random() < 0.25:
            keys["unique"] = self._pick(names.texts)
        if "steps" in self.pipeline and chance.random() < 0.3:
            keys["group_by"] = {"group": self._pick(names.labels)}
            members = [
                f"rows | map(attribute='{each}') | list" for each in names.texts if each.isidentifier()
            ]
            self._names = names = Names(["group"], members, ["count > 1"], ["group"], ["count"])
        if chance.random() < 0.3:
            keys["sort"] = {"by": self._pick(names.numbers), "descending": True}
        if chance.random() < 0.2:
            keys["top"] = 4
        return keys

    def _phase(self, number, size):
        chance, names, steps = self._chance, self._names, {}
        for _ in range(size):
            steps |= self._steps(next(self._tags), chance.choice(FIRST_KINDS if self._is_old else KINDS))
        check = {"that": self._pick(names.flags), "min_rate": chance.choice([0, 0, 0, 0, 0, 0.5])}
        phase = {"steps": steps, "checks": {f"check{number}": check}}
        if not self._is_old:
            phase["scores"] = {
                f"mean{number}": {"value": self._pick(names.numbers), "by": [self._pick(names.labels)]},
                f"match{number}": {"predicted": self._pick(names.labels), "expected": names.labels[0]},
            }
        if chance.random() < 0.4:
            export = {"where": self._pick(names.flags), "columns": {"said": self._pick(names.texts)}}
            phase["exports"] = {f"out/export{number}.csv": export}
        return phase

    def _steps(self, tag, kind):
        chance, names = self._chance, self._names
        text, items = self._pick(names.texts), self._pick(names.lists)
        keys = {"when": self._pick(names.flags)} if chance.random() < 0.2 else {}
        prompt = f"{tag}: {{{{ {text} }}}}" + " {{ tone }}" * (self._axis == "tone" and chance.random() < 0.5)
        asking = chance.choice([{}, {}, {"temperature": 0}, {"seed": 5}])
        if self._axis == "who" and chance.random() < 0.5:
            asking["model"] = "{{ who }}"
        each = {"for_each": items} if chance.random() < 0.25 else {}
        subject = "item" if each else text
        match kind:
            case "prompt" | "twin":
                keys |= asking | {"prompt": prompt}
                names.texts.append(tag)
            case "schema":
                keys |= asking | {"prompt": prompt, "schema": SCHEMA}
                names.flags.append(f"{tag}.good")
                names.labels.append(f"{tag}.label")
                names.lists.append(f"{tag}.parts")
            case "for_each":
                keys |= asking | {"for_each": items, "prompt": f"{tag}: {{{{ item }}}}"}
                keys |= chance.choice([{}, {"min_ok": 1}, {"when": "item != 'bell'"}])
                names.lists.append(tag)
            case "samples":
                keys |= {"prompt": prompt, "samples": 3, **chance.choice([{}, {"seed": 1}])}
                names.lists.append(tag)
            case "turns":
                keys |= asking | {"turns": f"['{tag}: first ' ~ {text}, 'And then?']"}
                names.lists.append(tag)
            case "tools":
                keys |= asking | {"prompt": prompt, "tools": ["look"]}
                names.texts.append(tag)
            case "python":
                keys |= {
                    "uses": "python",
                    "with": {"function": "tools.py:shout", "arguments": {"text": text}},
                }
                keys |= {} if self._is_old else chance.choice([{}, {"revision": "1"}])
                names.texts.append(tag)
            case "judge":
                how = chance.choice([{}, {"scale": 5}, {"versus": names.texts[0]}])
                keys |= each | {"uses": "judge", "model": "grader", "max_tokens": 200}
                keys["with"] = {"rubric": f"{tag}: It is clear.", "answer": subject} | how
                if not each:
                    (names.numbers if how else names.flags).append(f"{tag}.score" if how else f"{tag}.pass")
            case "reduce":
                keys |= asking | {"reduce": items, "batch_size": 2, "prompt": f"{tag}: {{{{ items }}}}"}
                names.texts.append(tag)
            case "embed":
                keys |= each | {"embed": f"{{{{ {subject} }}}}", "model": "embedder"}
                keys["hide"] = chance.random() < 0.5
                names.vectors += [] if each else [tag]
            case "retrieve":
                keys |= {"uses": "retrieve", **chance.choice([{}, {"model": "embedder"}])}
                keys["with"] = {"query": f"{{{{ {text} }}}} bell", "from": "corpus.jsonl", "top": 2}
                keys["with"] |= chance.choice([{}, {"rerank": "ranker"}])
                names.lists.append(f"{tag} | map(attribute='text') | list")
            case "http":
                keys |= each | {"uses": "http", **chance.choice([{}, {"revision": "1"}])}
                body = {"q": f"{tag}: {{{{ {subject} }}}}", "is_stored": "revision" in keys}
                keys["with"] = {"endpoint": "app", "path": "/ask", "json": body}
                names.texts += [] if each else [f"{tag}.answer"]
        return {tag: keys} | ({f"{tag}_twin": keys} if kind == "twin" else {})


def _lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


class Services:
    """The model and the app. `bought` counts each request, or text to embed, whose reply can be stored."""

    def __init__(self, fake_server, kind="openai"):
        self.bought = Counter()
        self.tags = []
        """For each chat request: its tag, and whether it is a repair, a tool turn or an overflow."""
        self.on_request = bool
        self.salt = str
        """Gives a text that is mixed into each reply."""
        self.model = fake_server(self._answer, kind, models=MODELS, vectors=self._vectors, dimensions=8)
        self.app = fake_server(routes={"POST /ask": self._ask})

    def _answer(self, call):
        self.on_request()
        request = json.dumps([call.model, call.messages, call.body.get("seed")], ensure_ascii=False)
        is_first = len(call.messages) == 1 + bool(call.system)
        overflows = LONG in request and call.model == "writer"
        is_extra = overflows or not (is_first or call.prompt == "And then?")
        self.tags.append((re.search(r"s\d+(?=:)", request)[0], is_extra))
        if overflows:
            return Failure(400, "It is too long.", code="context_length_exceeded")
        if REFUSED in request:
            return Failure(400, "No.")
        if CUT in request:
            return Answer("It was", finish_reason="length")
        self.bought[request] += 1
        chance = random.Random(request + self.salt())
        if call.body.get("tools") and is_first:
            return Answer(tool_calls=[ToolCall("look", {"topic": chance.choice(WORDS)}, "call_1")])
        if shape := call.body.get("response_format"):
            if is_first and chance.random() < 0.15:
                return "This needs a repair."
            return _instance(shape["json_schema"]["schema"], chance)
        return " ".join(chance.choices(WORDS, k=2))

    def _vectors(self, call):
        self.on_request()
        query = call.body.get("query")
        if any(REFUSED in text for text in call.texts):
            return Failure(400, "No.")
        self.bought.update(json.dumps([call.model, query, text], ensure_ascii=False) for text in call.texts)
        return None if query else [fake_vector(text, size=8) for text in call.texts]

    def _ask(self, body):
        self.on_request()
        if REFUSED in body["q"]:
            return Failure(400, "No.")
        if body["is_stored"]:
            self.bought[body["q"]] += 1
        return {"answer": WORDS[zlib.crc32(body["q"].encode()) % len(WORDS)]}


def _instance(schema, chance):
    if "enum" in schema:
        return chance.choice(schema["enum"])
    match schema["type"]:
        case "object":
            return {name: _instance(each, chance) for name, each in schema["properties"].items()}
        case "array":
            return [_instance(schema["items"], chance) for _ in range(chance.randint(0, 3))]
        case "boolean":
            return chance.random() < 0.7
        case "integer":
            return chance.randint(1, 5)
    return chance.choice(WORDS)
