"""`uses: python`."""

import pytest


def test_parameters_are_bound_by_name_and_make_dependencies(run, fake_server, write):
    write(
        "hooks.py",
        """
        def score(reply, ticket_text, /, weight=1, bonus=0):
            return {"same": reply == ticket_text, "points": (weight, bonus)}

        async def doubled(item):
            return item * 2
        """,
    )
    result = run(
        """
        vars: {weight: 3}
        input: [{Ticket Text: hello}]
        steps:
          reply: {prompt: "{{ ticket_text }}"}
          scored: {uses: python, with: {function: "hooks.py:score"}}
          twice: {for_each: scored.points, uses: python, with: {function: "hooks.py:doubled"}}
        """,
        fake_server(),
    )
    assert result.rows[0]["scored"] == {"same": True, "points": [3, 0]}
    assert result.rows[0]["twice"] == [6, 0]


def test_arguments_are_expressions_and_functions_may_be_installed(run):
    result = run("""
        input: [{body: one two three}]
        steps:
          short:
            uses: python
            with:
              function: textwrap:shorten
              arguments: {text: body | upper, width: 9, placeholder: "'~'"}
    """)
    assert result.rows[0]["short"] == "ONE TWO~"


def test_a_declared_number_is_a_number(run, write):
    write("hooks.py", "def double(count: int): return count * 2")
    write("rows.csv", "count\n3\nmany\n")
    result = run("input: rows.csv\nsteps: {a: {uses: python, with: {function: 'hooks.py:double'}}}")
    assert result.rows[0]["a"] == 6
    assert "'count' must be int, not 'many'" in result.rows[1]["_forge"]["error"]["message"]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("{function: 'hooks.py:scor'}", "Did you mean 'score'?"),
        ("{function: 'hook.py:score'}", "hook.py does not exist"),
        ("{function: score}", "FILE.py:NAME"),
        ("{function: 'hooks.py:score'}", "unknown name 'replly'"),
        ("{function: 'hooks.py:score', arguments: {reply: reply}}", "no parameter 'reply'"),
        ("{function: 'hooks.py:score', arguments: {replly: repl}}", "unknown name 'repl'"),
        ("{function: 'hooks.py:score', argumnts: {}}", "argumnts"),
    ],
)
def test_a_typo_is_refused_before_any_call(run, fake_server, write, options, says):
    write("hooks.py", "def score(replly): return 1")
    server = fake_server()
    result = run(f"steps: {{reply: {{prompt: Hi}}, a: {{uses: python, with: {options}}}}}", server)
    assert (result.exit_code, server.calls) == (2, [])
    assert says in result.stderr


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("{1}", "not JSON"),
        ("float('nan')", "not a JSON"),
        ("exit(0)", "Exit"),
    ],
)
def test_a_fault_fails_only_its_row(run, write, kind, body, says):
    write("hooks.py", f"from sys import exit\n{kind} f(n): return {body} if n == 1 else n")
    result = run("input: [{n: 1}, {n: 2}]\nsteps: {a: {uses: python, with: {function: 'hooks.py:f'}}}")
    assert (result.exit_code, result.rows[1]["a"]) == (3, 2)
    assert result.rows[0]["_forge"]["error"]["code"] == "STEP"
    assert says in result.rows[0]["_forge"]["error"]["message"]


def test_a_function_changes_neither_the_input_nor_the_rows_on_standard_output(run, write):
    write("hooks.py", "print('loading')\ndef f(tags):\n    print('working')\n    return tags.pop()")
    result = run("input: [{tags: [a, b]}]\nsteps: {a: {uses: python, with: {function: 'hooks.py:f'}}}")
    assert [(row["tags"], row["a"]) for row in result.rows] == [(["a", "b"], "b")]
    assert "working" in result.stderr


def test_a_skipped_step_skips_a_function_unless_it_has_a_default(run, write):
    write("hooks.py", "def needs(a): return 'ran'\ndef copes(a='absent'): return a")
    result = run("""
        steps:
          a: {when: 1 > 2, value: 1}
          b: {uses: python, with: {function: "hooks.py:needs"}}
          c: {uses: python, with: {function: "hooks.py:copes"}}
    """)
    assert (result.exit_code, result.rows[0]["b"], result.rows[0]["c"]) == (0, None, "absent")


def test_a_blocking_function_does_not_stall_calls(run, fake_server, write):
    write(
        "hooks.py",
        """
        import threading
        answered = threading.Event()
        def wait(): return answered.wait(30)
        def release(reply): answered.set()
        """,
    )
    result = run(
        """
        steps:
          waited: {uses: python, with: {function: "hooks.py:wait"}}
          reply: {prompt: Hi}
          released: {uses: python, with: {function: "hooks.py:release"}}
        """,
        fake_server(),
    )
    assert result.rows[0]["waited"] is True


def test_a_hint_may_name_a_type_that_is_imported_only_for_checking(run, write):
    write(
        "hooks.py",
        """
        from typing import TYPE_CHECKING

        from forge import hookimpl

        if TYPE_CHECKING:
            from collections.abc import Sequence

        def repeated(tags: Sequence[str], times: int) -> Sequence[str]:
            return tags * times

        @hookimpl
        def forge_filters():
            return {"repeated": repeated}
        """,
    )
    result = run(
        """
        plugins: [hooks.py]
        input: [{tags: [a], times: "2"}]
        steps:
          by_step: {uses: python, with: {function: "hooks.py:repeated"}}
          by_filter: {value: tags | repeated(2)}
        """
    )
    assert result.exit_code == 0, result.stderr
    assert result.rows[0]["by_step"] == result.rows[0]["by_filter"] == ["a", "a"]
