"""Every way of running a generated job gives the rows and the verdict of a plain run, or is refused.

COMBINATION_SEEDS=FIRST:END sets other seeds, such as 0:500.
"""

import itertools
import json
import os
import random
import re
import runpy
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from generated_jobs import Job, Services

SEEDS = range(*map(int, os.environ.get("COMBINATION_SEEDS", "0:8").split(":")))
VERDICT = (
    "exit_code",
    "complete",
    "rows",
    "ok",
    "failed",
    "pending",
    "combinations",
    "comparisons",
    "phases",
)
PLANNED = re.compile(r"^(s\d+)\w* +(about )?(\d+)(\+?) +\d+ ", re.MULTILINE)


@dataclass
class Outcome:
    verdict: dict
    files: dict
    bought: Counter = field(compare=False)
    log: str = field(compare=False, repr=False)

    @property
    def exit_code(self):
        return self.verdict["exit_code"]

    def without(self, *keys):
        return _without([self.verdict, self.files], keys)


def _without(value, keys):
    if isinstance(value, dict):
        return {key: _without(each, keys) for key, each in value.items() if key not in keys}
    return [_without(each, keys) for each in value] if isinstance(value, list) else value


class Ways:
    """Each way has a folder, and so a store, of its own."""

    def __init__(self, seed, services, run_forge, root):
        self.job, self.services, self.chance = Job(seed), services, random.Random(seed)
        self.run_forge, self._root = run_forge, root

    def write(self, way, **keys):
        return self.job.write(self._root / way, self.services.model.url, self.services.app.url, **keys)

    def run(self, way, *args, command="run", through=None, **keys):
        path, before = self.write(way, **keys), self.services.bought.copy()
        summary = path.with_name("summary.json")
        log = (through or self._in_process)(command, path, *args, "--summary", summary)
        figures = json.loads(summary.read_bytes())
        verdict = _without({key: figures.get(key) for key in VERDICT}, ["output"])
        files = {each.name: _content(each) for each in path.parent.glob("out/*")}
        return Outcome(verdict, files, self.services.bought - before, log)

    def plan(self, way):
        """For each tag, the fewest calls that the plan allows, and the most without repairs and tools."""
        before = len(self.services.model.calls), len(self.services.app.requests)
        result = self.run_forge("plan", self.write(way), "--run-code")
        assert result.exit_code == 0, result.stderr
        assert before == (len(self.services.model.calls), len(self.services.app.requests))
        least, unsure = Counter(), set(re.findall(r"^(s\d+): \d+ texts? would", result.stdout, re.MULTILINE))
        vague = set(unsure)
        for tag, about, calls, plus in PLANNED.findall(result.stdout):
            least[tag] += int(calls)
            unsure |= {tag} if about or plus else set()
            vague |= {tag} if about else set()
        return {tag: (0 if tag in vague else n, 10**6 if tag in unsure else n) for tag, n in least.items()}

    def run_as_planned(self, way, **keys):
        planned = self.plan(way)
        self.services.tags.clear()
        outcome = self.run(way, **keys)
        steps = [self.job.pipeline, *self.job.pipeline.get("then", ())]
        for phase, entry in zip(steps, outcome.verdict["phases"] or [{"started": True}], strict=False):
            for tag in phase["steps"].keys() & planned.keys() if entry["started"] else ():
                least, most = planned[tag]
                usual, extra = (self.services.tags.count((tag, is_extra)) for is_extra in (False, True))
                assert least - extra <= usual <= most, (way, tag, planned)
        return outcome

    def _in_process(self, *args):
        return self.run_forge(*args).stderr


def _content(path):
    text = path.read_text("utf-8")
    return [json.loads(line) for line in text.splitlines()] if path.suffix == ".jsonl" else text


@pytest.fixture
def ways(seed, fake_server, run_forge, tmp_path):
    return Ways(seed, Services(fake_server), run_forge, tmp_path)


@pytest.fixture
def plain(ways):
    outcome = ways.run_as_planned("plain")
    assert outcome.exit_code in (0, 1, 3), outcome.log
    return outcome


def from_the_store(ways, plain):
    pruned = ways.run_forge("store", "prune", ways.write("plain"), "--unused", "--run-code")
    assert "Dropped 0 of" in pruned.stdout or "Give each http step a revision" in pruned.stderr
    again = ways.run_as_planned("plain")
    assert (again, again.bought) == (plain, Counter())


def stopped_by_a_budget(ways, plain):
    calls = ways.chance.randint(1, plain.bought.total() // 2 + 1)
    budgets = {"calls": calls}, ways.chance.choice([{"tokens": 1000}, {"usd": 0.002}])
    bought = sum((ways.run("stopped", budget=each).bought for each in budgets), Counter())
    resumed = ways.run_as_planned("stopped")
    assert (resumed, bought + resumed.bought) == (plain, plain.bought)


def after_a_sample(ways, plain):
    """A sample's later phases can ask what the whole input's do not, but nothing is bought again."""
    sample, whole = ways.run("sampled", "--sample", 3), ways.run("sampled")
    assert whole == plain
    assert not Counter({key: (sample.bought + whole.bought)[key] for key in whole.bought}) - plain.bought


def until_decided(ways, plain):
    early = ways.run("plain", "--until-decided")
    if "then" in ways.job.pipeline:
        assert "cannot go with --until-decided" in early.log
    else:
        assert (early.exit_code, early.bought) == (plain.exit_code, Counter())


def as_shards(ways, plain):
    paths = [ways.write(f"shard{n}").with_name("shard.jsonl") for n in (1, 2, 3)]
    shards = [ways.run(f"shard{n}", "--shard", f"{n}/3", "-o", path) for n, path in enumerate(paths, 1)]
    if "then" in ways.job.pipeline:
        assert [("cannot go with --shard" in each.log, each.bought) for each in shards] == [
            (True, Counter())
        ] * 3
    else:
        assert ways.run("merged", *paths, command="merge") == plain


def in_batches(ways, plain):
    batched = ways.run("batched", "--batch")
    assert (batched.without("usd"), batched.bought) == (plain.without("usd"), plain.bought)
    assert not ways.run("batched").bought


def with_replies_that_differ_each_time(ways, plain):
    numbers = itertools.count()
    ways.services.salt = lambda: str(next(numbers))
    ways.run("varied", budget={"calls": plain.bought.total() // 2 + 1})
    first, again = ways.run("varied"), ways.run("varied")
    ways.services.salt = str
    assert (again, again.bought) == (first, Counter())


@pytest.mark.parametrize("seed", SEEDS)
def test_each_way_gives_what_a_plain_run_does(ways, plain):
    from_the_store(ways, plain)
    stopped_by_a_budget(ways, plain)
    after_a_sample(ways, plain)
    until_decided(ways, plain)
    as_shards(ways, plain)
    in_batches(ways, plain)
    with_replies_that_differ_each_time(ways, plain)


@pytest.mark.parametrize("seed", SEEDS[::8])
def test_a_killed_run_is_resumed(ways, plain, spawn_forge):
    process = spawn_forge("run", ways.write("killed"))
    left = itertools.count(plain.bought.total() // 2, -1)
    ways.services.on_request = lambda: next(left) or process.kill()
    process.communicate()
    ways.services.model.stop()  # Requests that were on their way must not count as the next run's.
    ways.services.model.start()
    resumed = ways.run_as_planned("killed")
    assert (resumed, resumed.bought - plain.bought) == (plain, Counter())


@pytest.fixture(scope="module")
def nodes():
    with runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/ray_nodes.py"))["Nodes"](2) as nodes:
        yield nodes


@pytest.mark.real
@pytest.mark.ray
@pytest.mark.parametrize("options", [(), ("--worker-calls",)], ids=["driver", "workers"])
@pytest.mark.parametrize("seed", SEEDS[::4])
def test_on_ray(ways, plain, nodes, spawn_forge, options):
    def spawned(*args):
        return spawn_forge(*args, env=os.environ | nodes.env).communicate(timeout=300)[1]

    spread = ways.run("ray", "--ray", nodes.address, *options, through=spawned)
    assert (spread, spread.bought) == (plain, plain.bought), spread.log
    again = ways.run("ray")
    assert (again, again.bought) == (plain, Counter())
