# The model that app.py answers with.
endpoints:
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}
