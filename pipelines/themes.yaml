# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# What do a bank's customers write about? Drops messages that repeat another, and sums up the largest groups.
# The rows here are model-written, in the layout of BANKING77. With that set's own file:
#   forge run themes.yaml -i test.csv
endpoints:
  writer: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}
  embedder: {runtime: {model: "hf:sentence-transformers/all-MiniLM-L6-v2"}}

vars: {writer: granite-4.0-350m, embedder: all-MiniLM-L6-v2}

input: data/bank-messages.csv
output: out/themes.jsonl

steps:
  vector: {embed: "{{ text }}", model: "{{ embedder }}", hide: true}

then:
  - input:
      unique: {by: vector, similar: 0.9}
      group_by: category
      sort: {by: count, descending: true}
      top: 3
    steps:
      theme:
        reduce: rows | map(attribute='text') | list
        model: "{{ writer }}"
        prompt: |
          {{ items | join('\n') }}

          In one sentence, what do these bank customers want?
        temperature: 0
        max_tokens: 120
        batch_size: 40
