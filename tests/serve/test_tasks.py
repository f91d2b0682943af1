"""Tasks: the pipelines that the gateway runs by name on one row."""

import itertools
import time

from served import connect, send

from forge.testing import Failure, Silence, fake_vector


def test_a_task_runs_afresh_and_leaves_nothing(serve, pipeline, fake_server, write, tmp_path):
    server = fake_server(["one", "two"])
    write("tasks/greet.yaml", "steps: {said: {prompt: 'Greet {{ name }}', temperature: 0}}")
    gateway = serve(pipeline("", server))
    rows = [send(gateway, "/v1/tasks/greet", {"name": "{{ 7*7 }}"}).json for _ in range(2)]
    assert [(row["said"], row["_forge"]["status"]) for row in rows] == [("one", "ok"), ("two", "ok")]
    assert server.calls[0].prompt == "Greet {{ 7*7 }}"
    assert not list(tmp_path.rglob("store.sqlite"))
    for path, body, status in [
        ("gret", {}, 404),
        ("..%2Fpipeline", {}, 404),
        ("greet", {}, 400),
        ("greet", [], 400),
        ("greet", b"\xff", 400),
        ("greet", {"name": "A", "_forge": {"status": "failed"}}, 400),
    ]:
        assert send(gateway, f"/v1/tasks/{path}", body).status == status, (path, body)
    server.script = Failure(400, "no")
    assert send(gateway, "/v1/tasks/greet", {"name": "A"}).json["error"]["code"] == "invalid_request"


def let_files_settle():
    """A gateway keeps a compiled task only if its files are over a second old."""
    time.sleep(1.1)


def test_an_edit_to_any_file_of_a_task_applies_to_the_next_request(serve, pipeline, fake_server, write):
    steps = """
        files: {b: NAME-b.txt}
        steps:
          said: {prompt_file: NAME-a.txt}
          made: {uses: python, with: {function: "NAME_code.py:f"}}
          all: {value: "said ~ b[0] ~ made ~ 'old'"}
    """
    files = {
        "NAME-a.txt": "old",
        "NAME-b.txt": "old",
        "NAME_code.py": "import NAME_helper\ndef f(): return 'old' + NAME_helper.WORD",
        "NAME_helper.py": "WORD = 'old'",
        "NAME.yaml": steps,
    }

    def save(task, file, word="old"):
        write(f"tasks/{file.replace('NAME', task)}", files[file].replace("NAME", task).replace("old", word))

    edited = {f"task{number}": file for number, file in enumerate(files)}
    for task, file in itertools.product(edited, files):
        save(task, file)
    gateway = serve(pipeline("", fake_server(lambda call: call.prompt)))
    let_files_settle()
    assert {send(gateway, f"/v1/tasks/{task}", {}).json["all"] for task in edited} == {"old" * 5}
    for place, (task, file) in enumerate(edited.items()):
        save(task, file, "new")
        assert send(gateway, f"/v1/tasks/{task}", {}).json["all"].index("new") == 3 * place


def test_a_tasks_corpus_is_embedded_once_for_each_model_and_edit(serve, pipeline, fake_server, write):
    size = 64
    server = fake_server(vectors=lambda call: [fake_vector(text, size=size) for text in call.texts])
    search = "{uses: retrieve, model: fake, with: {from: docs/*.txt, query: '{{ q }}', top: 1}}"
    write("tasks/find.yaml", f"steps: {{found: {search}}}")
    write("tasks/docs/a.txt", "red kettle")
    gateway = serve(pipeline("", server))
    let_files_settle()

    def best(query):
        return send(gateway, "/v1/tasks/find", {"q": query}).json["found"][0]["text"]

    def times_embedded():
        return sum(call.texts.count("red kettle") for call in server.calls)

    assert best("red") == "red kettle"
    assert "unknown name 'q'" in send(gateway, "/v1/tasks/find", {"other": "red"}).text
    assert (best("kettle"), times_embedded()) == ("red kettle", 1)
    size = 32
    assert "names two models" in send(gateway, "/v1/tasks/find", {"q": "red"}).text
    assert (best("red"), times_embedded()) == ("red kettle", 2)
    write("tasks/docs/b.txt", "blue mug")
    assert best("blue") == "blue mug"


def test_a_task_runs_every_phase(serve, pipeline, fake_server, write):
    words = "{input: {explode: {word: text.split()}}, steps: {loud: {prompt: '{{ word }}'}}}"
    joined = """{input: {group_by: []}, steps: {all: {value: "rows | join(attribute='loud')"}}}"""
    write("tasks/shout.yaml", f"then: [{words}, {joined}]")
    write("tasks/later.yaml", "then: [{steps: {seen: {read: '{{ path }}'}}}]")
    gateway = serve(pipeline("", fake_server(lambda call: call.prompt.upper())))
    row = send(gateway, "/v1/tasks/shout", {"text": "a b"}).json
    assert (row["all"], "rows" in row) == ("AB", False)
    assert "no row is left" in send(gateway, "/v1/tasks/shout", {"text": ""}).text
    assert "choose a local file" in send(gateway, "/v1/tasks/later", {"path": "a.txt"}).text


def test_a_caller_cannot_choose_a_tasks_file(serve, pipeline, fake_server, write):
    server = fake_server("A dot")
    private = write("tasks/dot.png", b"\x89PNG\r\n\x1a\n" + bytes(32))
    write("tasks/chosen.yaml", "steps: {seen: {prompt: Look, images: ['{{ path }}']}}")
    write("tasks/usual.yaml", "defaults: {images: '{{ path }}'}\nsteps: {seen: {prompt: Look}}")
    write("tasks/read.yaml", "steps: {seen: {read: '{{ path }}'}}")
    write("tasks/fixed.yaml", "steps: {seen: {prompt: Look, images: dot.png}}")
    gateway = serve(pipeline("", server))
    for task in ("chosen", "usual", "read"):
        assert "choose a local file" in send(gateway, f"/v1/tasks/{task}", {"path": str(private)}).text
    assert not server.calls
    assert send(gateway, "/v1/tasks/fixed", {}).json["seen"] == "A dot"


def test_a_departed_caller_cancels_its_task(serve, pipeline, fake_server, write, wait_until):
    server = fake_server([Silence(), "Hello"])
    write("tasks/ask.yaml", "steps: {said: {prompt: Hi}}")
    gateway = serve(pipeline("", server, max_concurrent=1))
    caller = connect(gateway)
    caller.request("POST", "/v1/tasks/ask", "{}")
    wait_until(lambda: server.calls)
    caller.close()
    wait_until(lambda: server.calls[0].disconnected)
    assert send(gateway, "/v1/tasks/ask", {}).json["said"] == "Hello"
