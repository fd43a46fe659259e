# Fill in a copy, and delete the keys that you do not need. The kustomization leaves this file out, so that
# applying it again cannot blank your credentials.
apiVersion: v1
kind: Secret
metadata: {name: trimtab}
stringData:
  AWS_ACCESS_KEY_ID: ""
  AWS_SECRET_ACCESS_KEY: ""
  AWS_DEFAULT_REGION: us-east-1
  AWS_ENDPOINT_URL: "" # only for a store other than Amazon's
  MLFLOW_TRACKING_USERNAME: ""
  MLFLOW_TRACKING_PASSWORD: ""
  MLFLOW_TRACKING_TOKEN: ""
  HF_TOKEN: ""
  TRIMTAB_WEBHOOK: ""
  OPENAI_API_KEY: "" # for an llm scorer at OpenAI; add a line for each name that a scorer's key_env gives
  TRIMTAB_SCORER_TOKEN: "" # for the http scorer
