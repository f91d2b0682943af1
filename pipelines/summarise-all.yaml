# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# One summary of all the documents. Run summarise-each.yaml first.
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

files: {documents: out/summaries.jsonl}

steps:
  left_out:
    value: documents | rejectattr('_forge.status', '==', 'ok') | map(attribute='path')

  overview:
    when: left_out == []
    temperature: 0
    prompt: |
      {% for document in documents if document.summary is not none %}
      {{ document.path }}: {{ document.summary }}

      {% endfor %}
      Write a short summary that covers each of these: {{ documents | map(attribute='path') | join(' and ') }}.

checks:
  covers_every_document: left_out == []
