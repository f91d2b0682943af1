"""The filters that grade answers, and those that order and split rows."""

from collections import Counter
from itertools import combinations

import pytest

from forge_plugins.filters.grading import bucket, fromjson, pass_at, satisfies, shuffle, token_f1


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("equals", "a: b", "a: b", "a: b\n"),
        ("equals", 4.0, "4", "4.0"),
        ("equals", {"a": [1], "b": True}, '{"b": true, "a": [1.0]}', '{"a": [1], "b": 1}'),
        ("equals", [1], [1], "not JSON"),
        ("contains", "Paris", "In Paris.", "in paris"),
        ("contains", 0, "10", "11"),
        ("contains", '"a":1', {"a": 1}, {"a": 2}),
        ("icontains", "ÉTÉ", "l'été", "ete"),
        ("contains-all", ["a", 2], "2a", "a"),
        ("contains-all", ' x ,, "a, ""b"" \\"c" , ', 'x a, "b" "c', 'x a "b" "c'),
        ("contains-any", "red, blue", "blue", "green"),
        ("starts-with", "Yes", "Yes.", " Yes"),
        ("regex", r"\d{4}", "in 1999", "in 99"),
        ("is-json", None, " null ", "NaN"),
        ("is-json", None, {"a": 1}, "```json\n{}\n```"),
    ],
)
def test_each_type_of_rule_and_its_reverse(kind, value, good, bad):
    for prefix, expected in (("", [True, False]), ("not-", [False, True])):
        forms = [{"type": prefix + kind, "value": value}]
        if isinstance(value, str | None):
            forms.append(f"{prefix}{kind}: {value}" if value else prefix + kind)
        for rule in forms:
            assert [satisfies(good, rule), satisfies(bad, [rule])] == expected


@pytest.mark.parametrize(
    "rule",
    [
        *("Paris", "", None, [], "javascript: true", "contains:", "not-not-equals: a", "regex: ("),
        *('contains-any: "a', 'contains-all: "a" b', "contains-any: ,", "is-json: {}", "equals"),
        {"type": "contains", "value": "a", "transform": "x"},
        ["contains: absent", "contians: a"],
    ],
)
def test_a_bad_rule_is_an_error(rule):
    with pytest.raises((TypeError, ValueError), match="rule"):
        satisfies("a", rule)


@pytest.mark.parametrize(
    ("check", "said"),
    [
        ("reply | satisfies(['contains: a', {'type': 'contians', 'value': 'b'}])", "contains"),
        ("reply | satisfies(rules)", "row 2: "),
        ("[reply] | map('satisfies', row.rules) | pass_at(1) > 0", "row 2: "),
        ("reply | satisfies(shared)", "bad regex"),
        ("[reply == 'a'] | pass_at(0) > 0", "whole number from 1"),
        ("reply | bucket(-1) == 0", "whole number from 1"),
    ],
)
def test_bad_arguments_are_found_before_any_call(run, fake_server, check, said):
    server = fake_server("a")
    result = run(
        f"""
        vars: {{shared: ["regex: ("]}}
        input: [{{rules: "equals: a"}}, {{rules: Paris}}]
        steps: {{reply: {{prompt: Hi}}}}
        checks: {{good: "{check}"}}
        """,
        server,
    )
    assert (result.exit_code, server.calls) == (2, [])
    assert said in result.stderr


def test_rules_that_are_never_applied_are_not_refused(run, fake_server):
    text = """
        input: [{kind: rule, rules: "equals: a"}, {kind: note, rules: Paris}]
        steps: {reply: {prompt: Hi}}
        checks:
          one: {that: reply | satisfies(rules), when: kind == 'rule'}
          two: kind == 'note' or reply | satisfies(rules)
        """
    result = run(text, fake_server("a"))
    assert result.exit_code == 0, result.stderr


def test_pass_at_is_the_share_of_draws_with_a_pass():
    for n in range(1, 9):
        for right in range(n + 1):
            tries = [True] * right + ([False, None] * n)[: n - right]
            for k in range(1, n + 1):
                draws = list(combinations(tries, k))
                assert pass_at(tries, k) == sum(map(any, draws)) / len(draws)
    for tries, k in (([True], 2), (["false"], 1), ([1], 1)):
        with pytest.raises((TypeError, ValueError), match="pass_at"):
            pass_at(tries, k)


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("The  Eiffel Tower!", "eiffel tower", 1),
        ("cat cat cat dog", "a cat, a cat", 2 / 3),
        ("north-east", "north east", 0),
        ("theatre", "atre", 0),
        ("red", ["blue", "red wine"], 2 / 3),
        ("the", "", 1),
        ("", "x", 0),
        (None, "", 0),
    ],
)
def test_token_f1_counts_as_squad_does(answer, reference, expected):
    assert token_f1(answer, reference) == pytest.approx(expected)


def test_fromjson_takes_only_json():
    assert fromjson('{"a": [1, null]}') == {"a": [1, None]}
    for text in ("{'a': 1}", "NaN", "", "[" * 500 + "]" * 500, "[" * 200_000):
        with pytest.raises(ValueError, match="JSON"):
            fromjson(text)


def test_orders_and_buckets_are_even_and_fixed_by_the_value():
    orders = Counter(tuple(shuffle([1, 2, 3], seed)) for seed in range(6000))
    buckets = Counter(bucket(value, 6) for value in range(6000))
    for counts in (orders, buckets):
        assert len(counts) == 6
        assert all(900 < count < 1100 for count in counts.values())
    assert bucket({"a": 1, "b": 2}, 10**9) == bucket({"b": 2, "a": 1}, 10**9)
    assert (bucket(7, 1000), bucket("7", 1000), "".join(shuffle(list("abcde"), "q"))) == (859, 859, "abdce")
