# PIPELINE DEFINITION
# Name: normalize
# Description: Fit the reward's gain and bias on the base model's samples.
# Inputs:
#    config: str
#    execution: str
#    sft: str [Default: '']
#    tokenize: str [Default: '']
#    train_reward: str [Default: '']
# Outputs:
#    uri: str
components:
  comp-normalize:
    executorLabel: exec-normalize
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
        train_reward:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        uri:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-normalize:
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
        - sft
        - '{{$.inputs.parameters[''sft'']}}'
        command:
        - trimtab
        - step
        - stage
        - normalize
        image: trimtab:0.2.0
pipelineInfo:
  name: normalize
root:
  dag:
    outputs:
      parameters:
        uri:
          valueFromParameter:
            outputParameterKey: uri
            producerSubtask: normalize
    tasks:
      normalize:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-normalize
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
            train_reward:
              componentInputParameter: train_reward
        taskInfo:
          name: normalize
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
      train_reward:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      uri:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
