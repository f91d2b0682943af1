# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# Checks which tools a model calls, and with what. No tool is run.
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

files: {shop_tools: data/tools.yaml}

input: {path: data/tool-requests.jsonl, key: id}
output: out/tool-calls.jsonl

steps:
  reply:
    prompt: "{{ request }}"
    tools: "{{ shop_tools }}"
    run_tools: false
    temperature: 0
    max_tokens: 200

checks:
  right_tools:
    that: reply.calls | map(attribute='name') | sort == expected | map(attribute='name') | sort
    min_rate: 0.7

scores:
  calls: {predicted: reply.calls, expected: expected, aggregate: f1}
