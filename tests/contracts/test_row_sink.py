"""What a scheduler may expect of any RowSink: rows can come in any order, and are left as they came."""

import json
import random
from contextlib import closing
from copy import deepcopy

import pytest

from forge.results.tally import Tally
from forge.runs.job import JobOptions, open_job
from forge.runs.scheduler import OrderedLines
from forge.testing import Failure


def lines(job, placed):
    written = []
    with closing(OrderedLines(written.append)) as sink:
        for place, row in placed:
            sink.add(place, row)
    rows = [json.loads(line) for line in b"".join(written).splitlines()]
    return len(rows), rows


def tally(job, placed):
    sink = Tally(job.pipeline)
    for place, row in placed:
        sink.add(place, row)
    return sink.done, sink.summary()


@pytest.mark.parametrize("sink", [lines, tally])
def test_the_order_of_arrival_changes_nothing(run, fake_server, write, tmp_path, sink):
    write("in.jsonl", [{"n": n} for n in range(10)])
    server = fake_server(lambda call: Failure(400, call.prompt) if call.prompt[0] in "37" else "ok")
    rows = run("input: in.jsonl\nmatrix: {m: [x, y]}\nsteps: {s: {prompt: '{{ n }} {{ m }}'}}", server).rows
    placed, before = list(enumerate(rows)), deepcopy(rows)
    with open_job(JobOptions(tmp_path / "pipeline.yaml")) as job:
        count, result = sink(job, placed)
        for order in (placed[::-1], random.Random(1).sample(placed, len(placed))):
            assert sink(job, order) == (count, result)
    assert (count, rows) == (20, before)
