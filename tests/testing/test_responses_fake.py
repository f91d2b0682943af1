"""The fake's Responses API is one that OpenAI's own SDK can read."""

import openai

from forge.testing import Answer, ToolCall


def test_the_sdk_reads_it_whole_and_streamed(fake_server):
    server = fake_server(
        Answer("One two", reasoning="Hm", tool_calls=[ToolCall("now", {"zone": "UTC"})]), "openai"
    )
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        whole = client.responses.create(model="fake", input="Hi", instructions="Be brief.")
        with client.responses.stream(model="fake", input="Hi") as events:
            streamed = events.get_final_response()
    for response in whole, streamed:
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
        assert (response.output_text, response.output[2].arguments) == ("One two", '{"zone":"UTC"}')
    assert (server.calls[0].prompt, server.calls[0].system) == ("Hi", "Be brief.")
