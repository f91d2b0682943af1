# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# How often is one try right, and how often is at least one of four?
# The rows here are model-written. GSM8K's answers, which end in "#### NUMBER", work too:
#   forge run pass-at-k.yaml -i test.jsonl --sample 50
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

input: data/word-problems.jsonl
output: out/pass-at-k.jsonl

steps:
  tries:
    prompt: |
      {{ question }}
      Work it out briefly, and end with the number that answers it.
    temperature: 0.7
    seed: 1
    samples: 4
    max_tokens: 400

  wanted:
    value: (answer ~ '').split('####') | last | trim | number

  right:
    for_each: tries
    value: item | extract('(-?\d[\d,]*(?:\.\d+)?)', last=true) | number(default=none) == wanted

scores:
  pass@1: right | pass_at(1)
  pass@4: right | pass_at(4)
