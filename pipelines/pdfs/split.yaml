# yaml-language-server: $schema=../../schemas/forge_schemas/pipeline.schema.json
# PDFs to a train and test split of chat JSONL. No question in it is nearly the same as another.
# The reports are made up. One repeats parts of another, as revised documents do.
endpoints:
  writer: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}
  embedder: {runtime: {model: "hf:sentence-transformers/all-MiniLM-L6-v2"}}

vars: {writer: granite-4.0-350m, embedder: all-MiniLM-L6-v2}
defaults: {model: "{{ writer }}", temperature: 0, max_tokens: 120}

input:
  path: "*.pdf"
  explode: {piece: text | chunks(70)}  # Small, to suit the samples.
  where: piece | length > 100
  keep: [path, piece]

steps:
  question:
    prompt: |
      {{ piece }}

      Write one short question that the text above answers. Give only the question.

  vector: {embed: "{{ question }}", model: "{{ embedder }}", hide: true}

then:
  # Duplicates go before the answers are bought, and before the split, so that none leaks into the test set.
  - input: {unique: {by: vector, similar: 0.9}}
    steps:
      answer:
        prompt: |
          {{ piece }}

          Answer from the text above, in one sentence: {{ question }}

      is_test: {value: piece | bucket(4) == 0}
    exports:
      ../out/pdfs-train.jsonl:
        where: not is_test
        columns: &chat
          messages: "[{'role': 'user', 'content': question}, {'role': 'assistant', 'content': answer}]"
      ../out/pdfs-test.jsonl: {where: is_test, columns: *chat}

output: ../out/pdfs.jsonl
