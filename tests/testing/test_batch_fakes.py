"""The fakes' batch routes, driven by the providers' own clients with their response checks on."""

import json

import anthropic
import openai

from forge.testing import Failure, Stall

SCRIPT = ["hello", Failure(400, "no"), Stall()]
BODY = {"model": "fake", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}


def test_openai(fake_server):
    server = fake_server(SCRIPT, kind="openai", api_key="key", hold_batches=True)
    route = "/v1/chat/completions"
    lines = [json.dumps({"custom_id": item, "method": "POST", "url": route, "body": BODY}) for item in "abc"]
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="key", _strict_response_validation=True
    ) as client:
        file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
        made = [
            client.batches.create(input_file_id=file.id, endpoint=route, completion_window="24h")
            for _ in range(2)
        ]
        assert made[0].status == "in_progress"
        assert [each.id for each in client.batches.list(limit=1)] == [made[1].id, made[0].id]
        server.hold_batches = False
        batch = client.batches.retrieve(made[0].id)
        assert (batch.status, batch.request_counts.completed) == ("expired", 1)
        answered = json.loads(client.files.content(batch.output_file_id).text)
        expired, refused = map(json.loads, client.files.content(batch.error_file_id).text.splitlines())
    reply = openai.types.chat.ChatCompletion.model_validate(answered["response"]["body"])
    assert (answered["custom_id"], reply.choices[0].message.content) == ("a", "hello")
    assert (refused["response"]["status_code"], expired["error"]["code"]) == (400, "batch_expired")


def test_anthropic(fake_server):
    server = fake_server(SCRIPT, kind="anthropic", api_key="key", hold_batches=True)
    with anthropic.Anthropic(base_url=server.url, api_key="key", _strict_response_validation=True) as client:
        batches = client.messages.batches
        requests = [{"custom_id": item, "params": BODY} for item in "abc"]
        made = [batches.create(requests=requests) for _ in range(2)]
        assert made[0].request_counts.processing == 3
        assert [each.id for each in batches.list(limit=1)] == [made[1].id, made[0].id]
        server.hold_batches = False
        assert batches.retrieve(made[0].id).processing_status == "ended"
        results = {each.custom_id: each.result for each in batches.results(made[0].id)}
    assert results["a"].message.content[0].text == "hello"
    assert (results["b"].error.error.type, results["c"].type) == ("invalid_request_error", "expired")
