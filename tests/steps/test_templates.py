"""Templates treat data as data, and fail where Jinja would guess."""

import json

import pytest

ROW = {
    "Ticket Text": "hello",
    "order": {"items": ["a", "é"], "n": 2},
    "flag": "false",
    "age": "18",
    "nine": "9",
    "nothing": None,
    "range": "wide",
}


@pytest.fixture
def render(run, fake_server):
    def render(key, source):
        step = {"prompt": "go", key: source} if key == "when" else {key: source}
        (row,) = run(f"input: [{json.dumps(ROW)}]\nsteps: {json.dumps({'s': step})}", fake_server()).rows
        return row["_forge"]["error"] or row["s"]

    return render


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ ticket_text }} {{ row['Ticket Text'] }} {{ range }}", "hello hello wide"),
        ("{{ order.items }} {{ order }}", '["a", "é"] {"items": ["a", "é"], "n": 2}'),
        ("{% for key, value in order.items() %}{{ key }};{% endfor %}", "items;n;"),
        ("{{ order.items | map('upper') }} {{ 'x' ~ order.items }}", '["A", "É"] x["a", "é"]'),
        ("{{ [order.n > 1, nothing] | join(' ') }} {{ '<é>' | tojson }}", 'true null "<é>"'),
        ("{{ nothing | default('-') }} {{ order.gone.deeper | default('-') }}", "- -"),
        ("a{{ '!' if order.n > 5 }}", "a"),
    ],
)
def test_values_render_as_text_or_json(render, template, text):
    assert render("prompt", template) == text


@pytest.mark.parametrize(
    "text", ["{{ 7*7 }}", "{# note", "{% if %}", "<|endoftext|>", "你好 🌍\r\n\u2028\x00"]
)
def test_data_reaches_the_model_unchanged(run, fake_server, write, text):
    server = fake_server("ok")
    write("in.jsonl", [{"text": text}])
    result = run("input: in.jsonl\nsteps: {s: {prompt: '>{{ text }}'}}", server)
    assert (server.calls[0].prompt, result.rows[0]["text"]) == (f">{text}", text)


@pytest.mark.parametrize(
    ("key", "source", "says"),
    [
        ("when", "flag", "must be true or false"),
        ("when", "not flag", "used as a condition"),
        ("when", "flag or false", "used as a condition"),
        ("when", "flag == false", "is compared with"),
        ("when", "age == 18", "| number"),
        ("when", "age != 18", "| number"),
        ("when", "age in [17, 18]", "| number"),
        ("when", "[age] == [18]", "| number"),
        ("when", "age > nine", "letter by letter"),
        ("when", "order.urgnet", "no field 'urgnet'"),
        ("when", "order.gone == none", "no field 'gone'"),
        ("when", "order.gone is none", "no field 'gone'"),
        ("when", "nothing > 1", "cannot be ordered"),
        ("value", "[age] | select('eq', 18) | list", "| number"),
        ("value", "age + nine", "joined, not added"),
        ("value", "age * 2", "would be repeated"),
        ("value", "ticket_text | int", "not a number"),
        ("value", "{'a': order.gone}", "no field 'gone'"),
        ("value", "1 / 0", "ZeroDivisionError"),
        ("value", "ticket_text.__class__", "no field"),
        ("prompt", "{% if flag %}yes{% endif %}", "used as a condition"),
        ("prompt", "{{ order.keys }}", "no field 'keys'"),
        ("prompt", "{{ ticket_text.title }}", "no field 'title'"),
        ("prompt", "{{ order.items.append(1) }}", "unsafe"),
        ("prompt", "{{ 'ab' * 100000000 }}", "longer than"),
        ("prompt", "{{ nothing | default('') }}", "the prompt is empty"),
    ],
)
def test_what_would_be_a_quiet_wrong_answer_is_an_error(render, key, source, says):
    error = render(key, source)
    assert error["code"] == "TEMPLATE"
    assert says in error["message"]


@pytest.mark.parametrize(
    "source", ["age | int == 18", "1 < order.n <= 2", "{{ nothing == none }}", "'a' in order.items"]
)
def test_sound_conditions_hold(render, source):
    assert render("when", source) == "go"


def test_a_field_missing_from_some_rows_fails_only_those(run):
    result = run("""
        input: [{a: 1, b: 2}, {a: 1}]
        steps: {lenient: {value: b | default(0)}, strict: {value: b}}
        """)
    assert [(row["lenient"], row["_forge"]["status"]) for row in result.rows] == [(2, "ok"), (0, "failed")]
