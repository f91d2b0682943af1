# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# A judge compares a new prompt's replies with an old one's, in both orders.
# The embedded model is too small to be a good judge. For real work, give `grade` a larger one.
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

vars: {judge: granite-4.0-350m}
defaults: {temperature: 0, max_tokens: 150}

input:
  - {question: "Why is the sky blue?"}
  - {question: "Why does bread rise?"}
  - {question: "What causes the tides?"}
  - {question: "Why does ice float?"}
output: out/pairwise.jsonl

steps:
  old: {prompt: "{{ question }} Answer in one word."}
  new: {prompt: "{{ question }} Explain the cause in one sentence."}
  grade:
    uses: judge
    model: "{{ judge }}"
    max_tokens: 200
    with:
      rubric: The answer explains the cause, so that a child would learn something.
      question: question
      answer: new
      versus: old

scores:
  new_wins: grade.winner == 'answer'
  ties: grade.winner == 'tie'  # Many ties can mean that the judge goes by position alone.
