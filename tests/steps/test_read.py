"""The `read` step."""

import json

import pytest
from sample_documents import docx, paragraph, pdf, scan

READ = 'steps:\n  body: {read: "{{ file }}"}\n'
ASK = '  answer: {prompt: "{{ body }}"}\n'


def naming(*files):
    return f"input: {json.dumps([{'file': each} for each in files])}\n{READ}"


def test_it_gives_the_text_and_a_bad_file_fails_its_row(run, write, tmp_path):
    write("d/a.pdf", pdf("One"))
    write("d/b.docx", docx(paragraph("Two")))
    write("d/c.csv", "x,y\n")
    write("d/scan.pdf", pdf(scan))
    write("d/photo.png", b"\x89PNG\r\n\x1a\n")
    good = ["d/a.pdf", "d/../d/b.docx", str(tmp_path / "d/c.csv")]
    bad = {
        "d/scan.pdf": "a scan",
        "d/photo.png": "PNG",
        "d": "no file",
        "a\0": "no file",
        None: "needs a path",
    }
    rows = run(naming(*good, *bad)).rows
    assert [row["body"] for row in rows[:3]] == ["One", "Two", "x,y\n"]
    for row, cause in zip(rows[3:], bad.values(), strict=True):
        assert cause in row["_forge"]["error"]["message"]


def test_it_opens_nothing_outside_the_folder_or_hidden(run_forge, write, tmp_path):
    outside = write("job-secrets/key.txt", "private")
    write("job/.env", "NOTE=private")
    for link, target in {"link.txt": outside, "folder": outside.parent, "env.txt": ".env"}.items():
        (tmp_path / "job" / link).symlink_to(target)
    escapes = ["../job-secrets/key.txt", str(outside), "link.txt", "folder/key.txt", "folder/../missing"]
    write("job/pipeline.yaml", naming(*escapes, ".env", "env.txt"))
    result = run_forge("run", "job/pipeline.yaml")
    messages = [row["_forge"]["error"]["message"] for row in result.rows]
    assert ["outside" in each for each in messages] == [True] * 5 + [False] * 2
    assert all("hidden" in each for each in messages[5:])
    assert "private" not in result.stdout + result.stderr


def test_only_a_changed_file_is_asked_about_again(run, run_forge, write, fake_server):
    server = fake_server()
    write("a.txt", "first")
    write("b.txt", "other")
    run(naming("a.txt", "b.txt") + ASK, server)
    write("a.txt", "second")
    assert run_forge("plan", "pipeline.yaml").exit_code == 0
    assert run_forge("run", "pipeline.yaml").exit_code == 0
    assert len(server.calls) == 3


def test_it_goes_through_a_list(run, write):
    write("a.txt", "A")
    write("b.txt", "B")
    text = 'input: [{all: [a, b]}]\nsteps: {body: {read: "{{ item }}.txt", for_each: all}}'
    assert run(text).rows[0]["body"] == ["A", "B"]


@pytest.mark.parametrize("key", ["prompt: Hello", "value: 1", "uses: python"])
def test_it_takes_no_other_kind_of_key(run, key):
    result = run(f"steps: {{body: {{read: a.txt, {key}}}}}")
    assert (result.exit_code, "a read step does not take this key" in result.stderr) == (2, True)
