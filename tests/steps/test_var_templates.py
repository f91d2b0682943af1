"""Text written in `vars` or `matrix` is a template. Data and `--var` never are."""

import pytest

import forge


def test_matrix_text_is_filled_for_each_row_and_reported_as_written(run, fake_server, write):
    write("ask.md", "{{ style }}!")
    server = fake_server()
    text = """
        input: [{Ticket Text: "{{ 7 * 7 }}"}, {Ticket Text: b}]
        vars: {quoted: "<{{ ticket_text }}>"}
        matrix: {style: ["A {{ quoted }}", "B {{ ticket_text }}", C]}
        steps:
          inline: {prompt: "{{ style }}"}
          filed: {prompt_file: ask.md}
        checks: {echoed: inline == style}
    """
    result = run(text, server)
    assert result.exit_code == 0, result.stderr
    filled = ["A <{{ 7 * 7 }}>", "B {{ 7 * 7 }}", "C", "A <b>", "B b", "C"]
    assert [(row["inline"], row["filed"]) for row in result.rows] == [(each, f"{each}!") for each in filled]
    assert result.rows[3]["_forge"]["matrix"] == {"style": "A {{ quoted }}"}
    paid = len(server.calls)
    assert (run(text, server).stdout, len(server.calls)) == (result.stdout, paid)


def test_the_text_can_name_a_prompt_file_and_reaches_python_filled(run, fake_server, write):
    write("short.md", "Short {{ text }}")
    write("long.md", "Long {{ text }}")
    write("mine.py", "def f(note): return note")
    text = """
        input: [{text: a}]
        vars: {file: "{{ size }}.md", note: "{{ size }} {{ text }}"}
        matrix: {size: [short, long]}
        steps:
          a: {prompt_file: "{{ file }}"}
          b: {uses: python, with: {function: "mine.py:f"}}
    """
    rows = run(text, fake_server()).rows
    assert [(row["a"], row["b"]) for row in rows] == [("Short a", "short a"), ("Long a", "long a")]


def test_a_step_that_the_text_names_is_waited_for_and_its_skip_passes_on(run, fake_server):
    result = run(
        """
        input: [{text: a, go: true}, {text: b, go: false}]
        matrix:
          way:
            - {first: "1 {{ text }}", second: "2 {{ draft }}"}
            - {first: "3 {{ text }}", second: "4 {{ text }}"}
        steps:
          draft: {prompt: "{{ way.first }}", when: go}
          review: {prompt: "{{ way.second.strip() }}"}
        """,
        fake_server(),
    )
    assert [row["review"] for row in result.rows] == ["2 1 a", "4 a", None, "4 b"]


def test_text_is_filled_wherever_a_var_can_stand(run, fake_server):
    server = fake_server()
    result = run(
        """
        input: [{csv: "x,y"}]
        vars:
          base: 5
          longest: "{{ base * 2 }}"
          parts: "{{ csv.split(',') }}"
          line: "- {{ item }}\\n"
          absent: "{{ row.nothing }}"
          braces: "{% raw %}{{ kept }}{% endraw %}"
        steps:
          each:
            for_each: parts
            prompt: "{{ line }}{{ braces if item else absent }}"
            max_tokens: "{{ longest }}"
        """,
        server,
    )
    assert result.rows[0]["each"] == ["- x\n{{ kept }}", "- y\n{{ kept }}"]
    assert server.calls[0].body["max_tokens"] == 10


def test_data_files_and_given_vars_stay_text(run, write, tmp_path):
    write("note.md", "{{ text }}")
    text = """
        input: [{text: a, styles: ["{{ text }}"]}]
        vars: {style: "A {{ text }}", given: "B {{ text }}", both: "{{ given }} {{ note }}"}
        files: {note: note.md}
        steps:
          all: {value: "[style, given, both]"}
    """
    expected = ["A a", "{{ 1 }}", "{{ 1 }} {{ text }}"]
    assert run(text, None, "--var", "given={{ 1 }}").rows[0]["all"] == expected
    assert forge.run(tmp_path / "pipeline.yaml", vars={"given": "{{ 1 }}"}).rows[0]["all"] == expected


def test_a_loop_variable_that_hides_a_var_stays_text(run, fake_server):
    text = """
        input: [{styles: ["{{ 1 }}"]}]
        vars: {style: "A {{ styles | length }}"}
        steps: {a: {prompt: "{{ style }} {% for style in styles %}{{ style }}{% endfor %}"}}
    """
    assert run(text, fake_server()).rows[0]["a"] == "A 1 {{ 1 }}"


@pytest.mark.parametrize(
    ("head", "step", "said"),
    [
        ("vars: {x: 'a {{ x }}'}", "prompt: '{{ x }}'", "circle: vars.x -> vars.x"),
        ("vars: {x: '{{ y }}'}\nmatrix: {y: [1, '{{ x }}']}", "prompt: '{{ x }}'", "matrix.y[1] -> vars.x"),
        ("matrix: {x: [a, '{{ txet }}']}", "prompt: '{{ x }}'", "matrix.x[1]: unknown name 'txet'"),
        ("vars: {x: '{{ a }}'}", "prompt: '{{ x }}'", "steps.a.prompt uses it"),
        ("vars: {x: '{{ open'}", "prompt: Hi", "{% raw %}"),
        ("vars: {x: '{{ text }}'}", "prompt: Hi, model: '{{ x }}'", "only through 'complexity'"),
    ],
)
def test_a_fault_in_the_text_is_found_before_any_call(run, fake_server, head, step, said):
    server = fake_server()
    result = run(f"input: [{{text: t}}]\n{head}\nsteps: {{a: {{{step}}}}}", server)
    assert (result.exit_code, server.calls) == (2, [])
    assert said in result.stderr


def test_text_that_doubles_without_end_fails_its_row(run):
    doubling = "".join(f"  v{n}: '{{{{ v{n + 1} }}}}{{{{ v{n + 1} }}}}'\n" for n in range(40))
    result = run(f"vars:\n{doubling}  v40: ''\nsteps: {{a: {{value: v0}}}}")
    assert "loop passes and calls" in result.rows[0]["_forge"]["error"]["message"]
