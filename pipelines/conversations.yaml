# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# A regression set of conversations: the last reply must show that the earlier turns were kept in mind.
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

input: {path: data/conversations.yaml, key: id}
output: out/conversations.jsonl

steps:
  replies:
    system: >-
      You take orders at a bookshop. Answer in one short sentence. Facts: we send books to any city,
      we sell gift cards, and a book can be returned within 30 days, never later.
    turns: user_says
    temperature: 0

checks:
  says_it: replies | last | matches(must_match)
  avoids_it:
    when: must_not_match is defined
    that: not (replies | last | matches(must_not_match))
