# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

input: quickstart.csv

defaults: {temperature: 0, max_tokens: 200}

steps:
  mood:
    prompt: "Is this review positive or negative? {{ text }}"
    schema:
      type: object
      properties:
        label: {enum: [positive, negative]}
      required: [label]
      additionalProperties: false

  reply:
    prompt: |-
      A customer wrote: {{ text }}
      Write one short sentence to {{ 'thank them' if mood.label == 'positive' else 'apologise and offer a refund' }}.
