"""The filters that forge adds."""

import json
import random

import pytest

from forge_plugins.filters import FILTERS

chunks = FILTERS["chunks"]


@pytest.fixture
def evaluate(run, write):
    """Each of `values` as `x`: the expression's value, or the row's error."""

    def evaluate(expression, *values):
        write("rows.jsonl", [{"x": value} for value in values])
        result = run(f"input: rows.jsonl\nsteps: {{y: {{value: {json.dumps(expression)}}}}}")
        assert len(result.rows) == len(values), result.stderr
        return [(row["_forge"]["error"] or {"message": row["y"]})["message"] for row in result.rows]

    return evaluate


def test_number_reads_what_is_plainly_a_number(evaluate):
    cases = {
        "1,234": 1234,
        "$18.": 18,
        " -3.5\n": -3.5,
        "-$5": -5,
        "$-5": -5,
        "\u22122": -2,
        ".5": 0.5,
        "1,234,567.25": 1234567.25,
        "**42**.": 42,
        "007": 7,
        "1e3": 1000,
        "18.00": 18,
        "5 €": 5,
        "9007199254740993": 9007199254740993,
        2.5: 2.5,
        None: None,
    }
    assert repr(evaluate("x | number", *cases)) == repr(list(cases.values()))


def test_number_refuses_what_could_be_another_number(evaluate):
    cases = ["1,5", "0,123", "1.234,56", "12,34,567", "3 or 4", "2 million", "5k", "50%", "1/2", "3-4", "(5)"]
    cases += ["- 5", "1 234", "1_000", "1.2.3", "", "nan", "inf", "1e999", "1e-999", "9" * 5000, True, [1]]
    assert all("is not a number" in message for message in evaluate("x | number", *cases))
    assert evaluate("x | number(default=none)", *cases) == [None] * len(cases)


@pytest.mark.parametrize(
    ("expression", "value", "expected"),
    [
        (r"x | extract('\d+')", "a 12 b 34", "12"),
        (r"x | extract('\d+', last=true)", "a 12 b 34", "34"),
        (r"x | extract('b (\d+)')", "a 12 b 34", "34"),
        (r"x | extract('(\w) (\d+)')", "a 12 b 34", ["a", "12"]),
        (r"x | extract('\d+') | number", "none", None),
        (r"x | extract('\d+')", None, None),
        (r"x | matches('\bcat\b')", "a cat sat", True),
        (r"x | matches('\\bcat\\b')", "concatenate", False),
        (r"x | matches('(o)\1')", "book", True),
        ("x | majority", [None, None, None, 1, 2, 2.0], 2),
        ("x | majority", ["b", "a", "a", "b"], "b"),
        ("x | majority", [True, 1, 0, 0], 0),
        ("x | majority", [[1], {"a": 1, "b": 2}, {"b": 2, "a": 1}], {"a": 1, "b": 2}),
        ("x | majority", [None], None),
        ("x | map('number') | majority", ["1,000", "7", "1000."], 1000),
        ("x | zip(x | reverse, x)", [1, 2], [[1, 2, 1], [2, 1, 2]]),
        ("x | chunks(100)", "short", ["short"]),
        ("x | chunks(tokens=100, overlap=5)", "", []),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_values(evaluate, expression, value, expected):
    assert repr(evaluate(expression, value)) == repr([expected])


@pytest.mark.parametrize(
    ("expression", "value", "says"),
    [
        ("not (x | matches('sorry'))", None, "matches needs text, not null"),
        ("x | extract('1')", [1], "extract needs text"),
        ("'a' | matches(x)", "(", "bad regex"),
        ("x | majority", "aab", "majority needs a list"),
        ("x | zip([1, 2])", [1], "one length, not 1 and 2"),
        ("x | zip('a')", [1], "zip needs a list"),
        ("'a' | number(default=x.typo)", {}, "no field 'typo'"),
    ],
)
def test_what_would_be_a_guess_fails_the_row(evaluate, expression, value, says):
    assert says in evaluate(expression, value)[0]


@pytest.mark.parametrize(
    ("use", "says"),
    [
        ("extract('(')", "bad regex"),
        ("map('matches', '[')", "bad regex"),
        ("map('numbr')", "Did you mean 'number'?"),
        ("extract", "missing a required argument"),
        ("chunks(100, overlp=5)", "overlp"),
        ("chunks(100, 100)", "half of tokens"),
        ("chunks(0)", "whole number of tokens"),
    ],
)
def test_bad_arguments_are_refused_before_any_call(run, fake_server, use, says):
    server = fake_server()
    result = run(f'steps: {{a: {{prompt: Hi}}, b: {{value: "a | {use}"}}}}', server)
    assert (result.exit_code, server.calls) == (2, [])
    assert says in result.stderr


@pytest.mark.parametrize(
    "parts", [["word ", "Stop. ", "\n\n", "\r\n", "12", "  "], "汉字。é🙂", "xQ", "🙂", " "]
)
@pytest.mark.parametrize("tokens", [10, 11, 57])
def test_chunks_lose_no_text(parts, tokens):
    text = "".join(random.Random(1).choices(parts, k=1000))
    pieces = chunks(text, tokens)
    assert "".join(pieces) == text
    assert all(chunks(piece, tokens + 1) == [piece] for piece in pieces)
    overlapping = chunks(text, tokens, tokens // 2)
    assert len(overlapping) > len(pieces) > 1
    assert text.startswith(overlapping[0])
    assert text.endswith(overlapping[-1])


@pytest.mark.parametrize("joint", [" ", ""])
@pytest.mark.parametrize("overlap", [4, 10])
def test_each_chunk_starts_inside_the_last_and_goes_further(joint, overlap):
    text = joint.join(chr(0x4E00 + number) for number in range(500))
    end = 0
    for piece in chunks(text, 20, overlap):
        start = text.index(piece)
        assert start < max(end, 1) < start + len(piece)
        end = start + len(piece)
    assert end == len(text)


def test_chunks_never_change_since_stored_replies_depend_on_them():
    text = (
        "The tide came in. It covered the road, and the cars waited.\n\nBy noon it was gone again. We left."
    )
    assert chunks(text, 20) == [
        "The tide came in. It covered the road, and the cars waited.\n\n",
        "By noon it was gone again. We left.",
    ]
    assert chunks(text, 20, 5)[1] == "waited.\n\nBy noon it was gone again. We left."
