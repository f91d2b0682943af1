# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# Classification, with the labels and the few-shot examples in files.
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

files:
  labels: data/labels.json
  examples: data/label-examples.csv

input: {path: data/messages.csv, key: id}
output: out/classified.csv

steps:
  sorted:
    system: |
      Sort a customer's message under one of these labels: {{ labels | join(', ') }}.
      {% for example in examples %}
      Message: {{ example.text }}
      Reply: {{ {'label': example.label} }}
      {% endfor %}
    prompt: "Message: {{ text }}"
    temperature: 0
    schema:
      type: object
      properties: {label: {enum: "{{ labels }}"}}
      required: [label]
      additionalProperties: false

checks:
  right_label: {that: sorted.label == expected, min_rate: 0.8}
