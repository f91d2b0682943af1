"""What a released forge stored still opens. Mend a failure in the product, never in the samples."""

import json
import shutil
import sqlite3
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest
from runtime_fakes import gguf

from forge.testing.batches import Batch

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True, params=[["v1"], ["v1", "v2"]], ids=["v1", "v2"])
def _samples(request, run_forge, fake_server, tmp_path, monkeypatch):
    """A later folder holds only the formats that changed."""
    for folder in ("job", *request.param):
        shutil.copytree(STORED / folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "store").rename(tmp_path / ".forge")
    gone = fake_server()
    gone.stop()
    monkeypatch.setenv("URL", gone.url)
    for name in ("XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "config"))


def output():
    return [json.loads(line) for line in (STORED / "v1/output.jsonl").read_bytes().splitlines()]


def test_the_store_answers_a_whole_run_with_no_server_and_no_tool(run_forge, tmp_path):
    result = run_forge("run", "pipeline.yaml")
    rows = result.rows
    for entry in (entry for row in rows for entry in row["_forge"]["steps"].values()):
        # The sample's rows are from before entries had a cost.
        assert entry.pop("usd") == pytest.approx((entry["input_tokens"] + 2 * entry["output_tokens"]) / 1e6)
    assert (result.exit_code, rows) == (0, output()), result.stderr
    assert not (tmp_path / "tool-ran").exists()
    shown = run_forge("store", "show", "pipeline.yaml").stdout
    assert [text for text in ("needs a repair", "A thought.", "price", "| 12") if text not in shown] == []


def test_a_batch_under_way_is_collected_and_not_submitted_again(run_forge, fake_server):
    provider = fake_server(kind="openai")
    provider.batches.append(Batch(**json.loads(Path("provider.json").read_bytes())))
    with closing(sqlite3.connect(".forge/store.sqlite")) as db, db:
        db.execute("UPDATE batches SET created = ?", [time.time()])  # forge forgets one after 31 days.
    proxies = dict.fromkeys(["HTTP_PROXY", "http_proxy"], provider.url)
    result = run_forge("run", "batch.yaml", "--batch", env=proxies)
    assert [row["echo"] for row in result.rows] == ["café bell", "café bell", "chain"]
    assert len(provider.batches) == 1


def test_shards_merge(run_forge):
    result = run_forge("merge", "pipeline.yaml", "shard-1.jsonl", "shard-2.jsonl")
    assert (result.exit_code, result.rows) == (0, output()), result.stderr


def test_output_is_a_baseline(run_forge, tmp_path):
    result = run_forge("run", "pipeline.yaml", "--baseline", "output.jsonl", "--summary", "s.json")
    assert result.exit_code == 0, result.stderr
    assert json.loads((tmp_path / "s.json").read_bytes())["baseline"]["matched"] == 6


def test_output_is_read_as_input(run):
    result = run("input: output.jsonl\nsteps: {again: {value: ideas}}")
    assert [row["again"] for row in result.rows] == [row["ideas"] for row in output()]


def test_the_models_folder_and_its_download_are_found(run_forge, hub, monkeypatch):
    assert run_forge("models", "pull", "hf:acme/tiny").exit_code == 0
    assert hub.requests == []
    assert run_forge("models", "rm", "hf:acme/tiny").exit_code == 0
    assert list(Path("models").rglob("*.*")) == []  # Only the receipt ties the projector to the model.
    monkeypatch.delenv("FORGE_MODELS")
    assert str(Path("/job/models")) in run_forge("models", "folder").stdout


def test_an_unfinished_download_is_listed_and_finished(run_forge, hub, tmp_path):
    folder = shutil.copytree(STORED / "v2/unfinished", tmp_path / "other")
    hub.files, env = {"tiny-Q4_K_M.gguf": gguf()}, {"FORGE_MODELS": str(folder)}
    assert "hf:acme/tiny" in run_forge("models", "list", env=env).stdout
    assert run_forge("models", "pull", "hf:acme/tiny", env=env).exit_code == 0
    assert sorted(each.name for each in folder.glob("acme/tiny/[!.]*")) == [
        "default.receipt.json",
        *hub.files,
    ]


def test_the_console_opens_chats_runs_and_settings(serve):
    url = serve("pipeline.yaml").url

    def get(path):
        with urllib.request.urlopen(f"{url}/api/{path}") as response:
            return response.read().decode()

    question, reply = json.loads(get("chats/1"))["messages"]
    assert (question["content"], reply["status"], reply["reasoning"]) == (
        "How high?",
        "complete",
        "A thought.",
    )
    assert reply["content"].startswith("Réponse")
    assert '"key":"units","value":"metric","confidence":0.8' in get("memories")
    for chat in json.loads(get("chats"))[:-1]:  # Only version 2 has a second chat.
        reply = json.loads(get(f"chats/{chat['id']}"))["messages"][1]
        assert (reply["content"], reply["status"]) == ("Once", "interrupted")

    *later, first = records = json.loads(get("runs"))["runs"]
    for record in records:
        assert (record["title"], record["counts"]["done"]) == ("Passed", 6)
        report = get(f"runs/{record['id']}/report")
        assert [row["quote"] for row in output() if row["quote"] not in report] == []
    for record in later:  # Only version 2 keeps calls, and the baseline.
        story = get(f"runs/{record['id']}/rows/1")
        assert [
            each for each in ("Be brief.", "Repair", "A thought.", "Tool result") if each not in story
        ] == []
        for against in ("", first["id"]):
            assert json.loads(get(f"runs/{record['id']}/changes?flip=same&against={against}"))["total"] == 6

    settings = json.loads(get("runtime"))["settings"]
    assert (settings["ctx_size"], settings["gpu_layers"]) == (512, 3)
