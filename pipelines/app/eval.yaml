# yaml-language-server: $schema=../../schemas/forge_schemas/pipeline.schema.json
# Tests the help desk in app.py over HTTP. docs/how-to/test-an-app.md has the commands.
endpoints:
  desk: {api: http, url: "${APP_URL:-http://127.0.0.1:8765}", max_concurrent: 2}

input: {path: questions.csv, key: id}

steps:
  reply:
    uses: http
    with: {endpoint: desk, path: /ask, json: {question: "{{ question }}"}}
    revision: ${APP_REVISION}

checks:
  right: {that: 'reply.answer | matches("\\b" ~ expected ~ "\\b")', min_rate: 0.7}
