"""Tests against SciPy, and error rates by simulation."""

import random
from functools import partial
from statistics import median

import pytest
from pytest import approx

from forge.core.figures import Rate
from forge.results import statistics
from forge.results.changes import Changes
from forge.results.paired import Pair
from forge_plugins.aggregates import AGGREGATES

stats = pytest.importorskip("scipy.stats")
TRIALS = 100
AT_MOST_5_PERCENT = stats.binom.ppf(0.999, TRIALS, 0.05)


def test_mcnemar_is_the_exact_binomial_test():
    rng = random.Random(0)
    for size in (3, 30, 3000, 100_000):
        for _ in range(20):
            ours = rng.binomialvariate(size, 0.5 + 1 / size**0.5 / 2)
            assert statistics.mcnemar(ours, size - ours) == approx(stats.binomtest(ours, size).pvalue)
    assert statistics.mcnemar(0, 0) == 1


def test_holm():
    assert statistics.holm([0.04, 0.01, 0.03, 0.005], 4) == approx([0.06, 0.03, 0.06, 0.02])
    assert statistics.holm([0.3, 0.01], 6) == approx([1, 0.06])


def paired(aggregate, blocks, is_exploded=False):
    pair = Pair(aggregate := AGGREGATES[aggregate](), is_exploded=is_exploded)
    for sides in blocks:
        pair.add(*(list(map(aggregate.per_row or (lambda row: row), side)) for side in sides))
    return pair


def flags(rng):
    ease = rng.random()
    return [[rng.random() < ease] for _ in "ab"]


def skewed(rng, rows=1):
    sizes = [rng.lognormvariate(0, 1) for _ in range(rows)]
    return [[size * rng.lognormvariate(0, 0.5) for size in sizes] for _ in "ab"]


def ratings(rng):
    return [[rng.choice([3, 4, 4, 5, 3])] for _ in "ab"]


def labels(rng):
    expected = rng.choice("aaabbc")
    return [[(expected if rng.random() < 0.6 else rng.choice("abc"), expected)] for _ in "ab"]


def exploded(rng):
    return [[rng.random() < 0.6] * 10 for _ in "ab"]


@pytest.mark.parametrize(
    ("aggregate", "block"),
    [
        ("mean", flags),
        ("mean", skewed),
        ("mean", exploded),
        ("median", ratings),
        ("p95", partial(skewed, rows=5)),
        ("macro_f1", labels),
        ("kappa", labels),
    ],
    ids=lambda each: each if isinstance(each, str) else getattr(each, "__name__", "skewed"),
)
def test_equal_sides_are_told_apart_at_most_5_times_in_100(aggregate, block):
    rng, different, worse, uncovered = random.Random(0), 0, 0, 0
    for _ in range(TRIALS):
        found = paired(aggregate, [block(rng) for _ in range(30)], block is exploded).difference
        different += found.p <= 0.05
        worse += found.one_sided(upwards=False) <= 0.05
        uncovered += not found.interval[0] <= 0 <= found.interval[1]
    print(f"of {TRIALS}: {different} different, {worse} worse, {uncovered} outside the interval")
    assert max(different, worse, uncovered) <= AT_MOST_5_PERCENT


def test_the_best_of_equal_combinations_wins_at_most_5_times_in_100():
    rng, wins = random.Random(0), 0
    for _ in range(2000):
        best, *others = sorted((rng.getrandbits(300) for _ in range(6)), key=int.bit_count, reverse=True)
        ps = [statistics.mcnemar((best & ~each).bit_count(), (each & ~best).bit_count()) for each in others]
        wins += min(statistics.holm(ps, 15)) <= 0.05
    print(f"of 2000: {wins} wins")
    assert 0 < wins <= 100


def test_a_plain_difference_has_a_p_that_survives_many_pairs():
    rng = random.Random(0)
    assert paired("mean", [[[rng.gauss(1, 1)], [rng.gauss(0, 1)]] for _ in range(200)]).difference.p < 1e-6


def test_a_rate_has_wilsons_interval():
    for passed, checked in ((0, 5), (7, 9), (2205, 3080)):
        wanted = stats.binomtest(passed, checked).proportion_ci(method="wilson")
        assert Rate(passed=passed, checked=checked).interval == approx(tuple(wanted), abs=1e-6)


def test_the_interval_of_a_mean_covers_it_95_times_in_100():
    rng, missed = random.Random(0), 0
    for _ in range(TRIALS):
        low, high = paired("mean", [ratings(rng) for _ in range(30)]).a.interval
        missed += not low <= 3.8 <= high
    assert missed <= AT_MOST_5_PERCENT


@pytest.mark.parametrize(("new_rate", "least", "most"), [(0.7, 0, AT_MOST_5_PERCENT), (0.4, 95, TRIALS)])
def test_gates_on_chance_rarely_fail_an_unchanged_job_and_find_a_real_fall(new_rate, least, most):
    rng, red = random.Random(0), 0

    def facts(row, rate):
        checks = {name: rng.random() < rate for name in "abcd"}
        return {"row": row, "checks": checks, "scores": {}, "steps": {}, "by_fallback": False}

    for _ in range(TRIALS):
        changes = Changes([{}], dict.fromkeys("abcd", "chance"), {})
        for row in range(1, 61):
            list(changes.add(0, facts(row, 0.7), facts(row, new_rate)))
        changes.finish()
        red += not all(change.held for change in changes.comparisons[0][1].values())
    print(f"of {TRIALS}: {red} failed")
    assert least <= red <= most


def test_a_difference_of_medians_has_the_p_of_an_exact_permutation_test():
    rng = random.Random(3)
    a, b = ([rng.randint(low, 30) for _ in range(9)] for low in (12, 0))
    test = stats.permutation_test(
        (a, b), lambda x, y: median(x) - median(y), permutation_type="samples", vectorized=False
    )
    assert paired("median", [[[x], [y]] for x, y in zip(a, b, strict=True)]).difference.p == approx(
        test.pvalue
    )


def test_an_interval_never_shows_a_difference_that_the_test_does_not():
    rng = random.Random(0)
    for _ in range(10):
        labels = [rng.randrange(77) for _ in range(40)]
        rows = [[[(each if rng.random() < right else -1, each)] for right in (0.15, 0.05)] for each in labels]
        found = paired("macro_f1", rows).difference
        assert found.p <= 0.05 or found.interval[0] <= 0 <= found.interval[1]
