# PIPELINE DEFINITION
# Name: promote
# Description: Register the policy, and make it the champion if it passes the gate.
# Inputs:
#    config: str
#    evaluate: str [Default: '']
#    execution: str
#    normalize: str [Default: '']
#    sft: str [Default: '']
#    tokenize: str [Default: '']
#    train_reward: str [Default: '']
#    tune_policy: str [Default: '']
# Outputs:
#    uri: str
components:
  comp-promote:
    executorLabel: exec-promote
    inputDefinitions:
      parameters:
        config:
          parameterType: STRING
        evaluate:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        execution:
          parameterType: STRING
        normalize:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        sft:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        tokenize:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        train_reward:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        tune_policy:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        uri:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-promote:
      container:
        args:
        - --config
        - '{{$.inputs.parameters[''config'']}}'
        - --execution
        - '{{$.inputs.parameters[''execution'']}}'
        - --uri
        - '{{$.outputs.parameters[''uri''].output_file}}'
        - tokenize
        - '{{$.inputs.parameters[''tokenize'']}}'
        - train-reward
        - '{{$.inputs.parameters[''train_reward'']}}'
        - normalize
        - '{{$.inputs.parameters[''normalize'']}}'
        - tune-policy
        - '{{$.inputs.parameters[''tune_policy'']}}'
        - evaluate
        - '{{$.inputs.parameters[''evaluate'']}}'
        - sft
        - '{{$.inputs.parameters[''sft'']}}'
        command:
        - trimtab
        - step
        - stage
        - promote
        image: trimtab:0.2.0
pipelineInfo:
  name: promote
root:
  dag:
    outputs:
      parameters:
        uri:
          valueFromParameter:
            outputParameterKey: uri
            producerSubtask: promote
    tasks:
      promote:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-promote
        inputs:
          parameters:
            config:
              componentInputParameter: config
            evaluate:
              componentInputParameter: evaluate
            execution:
              componentInputParameter: execution
            normalize:
              componentInputParameter: normalize
            sft:
              componentInputParameter: sft
            tokenize:
              componentInputParameter: tokenize
            train_reward:
              componentInputParameter: train_reward
            tune_policy:
              componentInputParameter: tune_policy
        taskInfo:
          name: promote
  inputDefinitions:
    parameters:
      config:
        parameterType: STRING
      evaluate:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      execution:
        parameterType: STRING
      normalize:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      sft:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      tokenize:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      train_reward:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      tune_policy:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      uri:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
