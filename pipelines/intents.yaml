# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# Which of two prompts finds a bank customer's intent more often, and is the difference real?
# The rows here are model-written, in the layout of BANKING77. With that set's own files:
#   forge run intents.yaml -i test.csv --var intents="$(cat categories.json)" --sample 100
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

vars:
  intents: [card_not_received, forgot_pin, close_account, charged_twice]

matrix: {prompt: [bare, listed]}  # Both get the intents in the schema; "listed" also names them.

input: data/intents.csv
output: out/intents.jsonl

steps:
  triage:
    system: >-
      Name the intent of a bank customer's message.
      {% if prompt == 'listed' %}It is one of these: {{ intents | join(', ') }}.{% endif %}
    prompt: "{{ text }}"
    temperature: 0
    max_tokens: 40
    schema:
      type: object
      properties: {intent: {enum: "{{ intents }}"}}
      required: [intent]
      additionalProperties: false

scores:
  intent: {predicted: triage.intent, expected: category, aggregate: macro_f1}
