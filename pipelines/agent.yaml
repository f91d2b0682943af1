# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# An agent with two specialists and a tool. It needs a model that can call tools.
plugins: [agent_tools.py]

endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}

input: agent.csv

defaults: {temperature: 0, max_tokens: 2000}

steps:
  quote:
    uses: agent
    with:
      goal: "Write {{ customer }} a short quote, with the total price, for this order: {{ order }}"
      max_steps: 2
      specialists:
        pricer:
          system: You price orders for a bicycle shop. Take every price from the tool, and never guess.
          tools: [price]
        writer:
          system: You write short, friendly messages to customers, with the figures that you are given.

checks:
  right_total: expected_total in quote.answer

budget: {calls: 60}
