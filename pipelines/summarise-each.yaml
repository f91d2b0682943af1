# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# Summarises each document in chunks. Then summarise-all.yaml makes one summary of them all.
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

vars: {chunk_tokens: 200}  # Small, to suit the samples. Half of your model's window is a good size.

input: {path: data/documents/*.txt, key: path}
output: out/summaries.jsonl
defaults: {temperature: 0}

steps:
  notes:
    for_each: text | chunks(chunk_tokens, 30)
    prompt: |
      {{ item }}

      Summarise the text above in two short sentences.

  summary:
    when: notes | length > 0
    prompt: |
      {{ notes | join('\n') }}

      Merge the notes above into one short paragraph.
