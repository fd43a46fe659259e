# PIPELINE DEFINITION
# Name: train-reward
# Description: Fit a scalar reward model to the comparisons.
# Inputs:
#    config: str
#    execution: str
#    sft: str [Default: '']
#    tokenize: str [Default: '']
# Outputs:
#    uri: str
components:
  comp-train-reward:
    executorLabel: exec-train-reward
    inputDefinitions:
      parameters:
        config:
          parameterType: STRING
        execution:
          parameterType: STRING
        sft:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        tokenize:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        uri:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-train-reward:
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
        - sft
        - '{{$.inputs.parameters[''sft'']}}'
        command:
        - trimtab
        - step
        - stage
        - train-reward
        image: trimtab:0.2.0
pipelineInfo:
  name: train-reward
root:
  dag:
    outputs:
      parameters:
        uri:
          valueFromParameter:
            outputParameterKey: uri
            producerSubtask: train-reward
    tasks:
      train-reward:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-train-reward
        inputs:
          parameters:
            config:
              componentInputParameter: config
            execution:
              componentInputParameter: execution
            sft:
              componentInputParameter: sft
            tokenize:
              componentInputParameter: tokenize
        taskInfo:
          name: train-reward
  inputDefinitions:
    parameters:
      config:
        parameterType: STRING
      execution:
        parameterType: STRING
      sft:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      tokenize:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      uri:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
