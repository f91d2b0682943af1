# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# Summarises each document, however long it is, and then all of them together.
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

defaults: {temperature: 0, max_tokens: 500}

input: {path: data/documents/*.txt, key: path}

steps:
  summary:
    reduce: text | chunks(100)
    prompt: |
      {{ items | join('\n\n') }}

      Summarise the text above in two short sentences.

then:
  - input: {keep: [path, summary]}
    output: out/summaries.jsonl

  - input: {group_by: []}
    steps:
      overview:
        reduce: rows | map(attribute='summary') | list
        prompt: |
          {{ items | join('\n\n') }}

          Write one short summary that covers each of the paragraphs above.

output: out/overview.jsonl
