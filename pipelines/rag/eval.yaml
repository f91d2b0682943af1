# yaml-language-server: $schema=../../schemas/forge_schemas/pipeline.schema.json
# Answers questions from a corpus, and scores both the search and the answers.
# The library is made up, and each question's `source` is model-labelled.
# The embedded model is too small to be a good judge. For real work, give `grade` a larger one.
endpoints:
  writer: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}
  embedder: {runtime: {model: "hf:sentence-transformers/all-MiniLM-L6-v2"}}

vars: {writer: granite-4.0-350m, judge: granite-4.0-350m, embedder: all-MiniLM-L6-v2}

input: questions.csv
output: ../out/rag.jsonl

steps:
  by_words:  # BM25, to compare with.
    uses: retrieve
    with: {query: "{{ question }}", from: passages.csv}

  found:
    uses: retrieve
    model: "{{ embedder }}"
    with: {query: "{{ question }}", from: passages.csv}

  answer:
    model: "{{ writer }}"
    temperature: 0
    max_tokens: 100
    prompt: |
      {{ found | map(attribute='text') | join('\n') }}

      Answer in one short sentence, from the text above: {{ question }}

  grade:
    uses: judge
    model: "{{ judge }}"
    max_tokens: 200
    with:
      rubric: grounded
      context: found | map(attribute='text') | join('\n')
      answer: answer

scores:
  recall_at_5: {value: "source in found | map(attribute='id')", min: 0.8}
  recall_at_5_by_words: source in by_words | map(attribute='id')
  groundedness: grade.pass
