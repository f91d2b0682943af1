# yaml-language-server: $schema=../schemas/forge_schemas/pipeline.schema.json
# Fields from images into a spreadsheet. It needs a vision model, and the xlsx extra.
endpoints:
  local: {url: "http://localhost:11434", model: "qwen2.5vl:7b"}

input: data/receipts/*.png
output: out/receipts.xlsx

steps:
  receipt:
    images: "{{ path }}"
    prompt: Read the shop's name, the date (as YYYY-MM-DD) and the total from this receipt.
    temperature: 0
    schema:
      type: object
      properties:
        shop: {type: string}
        date: {type: string, format: date}
        total: {type: number}
      required: [shop, date, total]
      additionalProperties: false
