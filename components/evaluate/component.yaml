# PIPELINE DEFINITION
# Name: evaluate
# Description: Compare the tuned policy with the base model on held-out prompts.
# Inputs:
#    config: str
#    execution: str
#    normalize: str [Default: '']
#    sft: str [Default: '']
#    tokenize: str [Default: '']
#    tune_policy: str [Default: '']
# Outputs:
#    uri: str
components:
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      parameters:
        config:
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
    exec-evaluate:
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
        - normalize
        - '{{$.inputs.parameters[''normalize'']}}'
        - tune-policy
        - '{{$.inputs.parameters[''tune_policy'']}}'
        - sft
        - '{{$.inputs.parameters[''sft'']}}'
        command:
        - trimtab
        - step
        - stage
        - evaluate
        image: trimtab:0.2.0
pipelineInfo:
  name: evaluate
root:
  dag:
    outputs:
      parameters:
        uri:
          valueFromParameter:
            outputParameterKey: uri
            producerSubtask: evaluate
    tasks:
      evaluate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-evaluate
        inputs:
          parameters:
            config:
              componentInputParameter: config
            execution:
              componentInputParameter: execution
            normalize:
              componentInputParameter: normalize
            sft:
              componentInputParameter: sft
            tokenize:
              componentInputParameter: tokenize
            tune_policy:
              componentInputParameter: tune_policy
        taskInfo:
          name: evaluate
  inputDefinitions:
    parameters:
      config:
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
