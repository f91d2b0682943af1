# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# Accuracy of two prompts with a five-sample vote. To gate a change of model against an earlier run:
#   forge run word-problems.yaml -o before.jsonl
#   forge run word-problems.yaml --registry ollama.json --baseline before.jsonl
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

matrix: {manner: [briefly, step by step]}

input: {path: data/word-problems.jsonl, key: id}
output: out/word-problems.jsonl

steps:
  tries:
    prompt: |
      {{ question }}
      Work it out {{ manner }}, then end with a line of the form "Answer: NUMBER".
    temperature: 0.7
    seed: 1
    samples: 5
    min_ok: 3

  vote:
    value: >-
      tries | map('extract', '(?i)answer(?: is)?\W*?:[\s*]*(\S+?)[.*]*(?:\s|$)', last=true)
      | map('number', default=none) | majority

checks:
  correct: {that: vote == answer | number, min_rate: 0.5, max_drop: 0.05}
