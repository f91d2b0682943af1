# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# Topics, to questions, to answers, to a judge. Only the good pairs become fine-tuning JSONL.
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

input: data/topics.txt
output: out/judged-pairs.jsonl
matrix: {asker: [a beginner, an expert, a sceptic]}  # Three questions for each topic.

steps:
  question:
    prompt: "Write one short question that {{ asker }} might ask about {{ text }}. Give only the question."
    preset: creative

  answer:
    system: Answer in one or two sentences.
    prompt: "{{ question }}"

  judge:
    prompt: |
      Score this answer from 1 (wrong or unhelpful) to 5 (correct and clear).
      Question: {{ question }}
      Answer: {{ answer }}
    temperature: 0
    schema:
      type: object
      properties: {reason: {type: string}, score: {enum: [1, 2, 3, 4, 5]}}
      required: [reason, score]
      additionalProperties: false

exports:
  out/train.jsonl:
    where: judge.score >= 4
    columns:
      messages: "[{'role': 'user', 'content': question}, {'role': 'assistant', 'content': answer}]"
