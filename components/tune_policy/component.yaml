# PIPELINE DEFINITION
# Name: tune-policy
# Description: Tune the policy by the config's method.
# Inputs:
#    cache_rewards: str [Default: '']
#    config: str
#    execution: str
#    normalize: str [Default: '']
#    sft: str [Default: '']
#    tokenize: str [Default: '']
# Outputs:
#    uri: str
components:
  comp-tune-policy:
    executorLabel: exec-tune-policy
    inputDefinitions:
      parameters:
        cache_rewards:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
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
    outputDefinitions:
      parameters:
        uri:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-tune-policy:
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
        - cache-rewards
        - '{{$.inputs.parameters[''cache_rewards'']}}'
        - sft
        - '{{$.inputs.parameters[''sft'']}}'
        command:
        - trimtab
        - step
        - stage
        - tune-policy
        image: trimtab:0.2.0
pipelineInfo:
  name: tune-policy
root:
  dag:
    outputs:
      parameters:
        uri:
          valueFromParameter:
            outputParameterKey: uri
            producerSubtask: tune-policy
    tasks:
      tune-policy:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-tune-policy
        inputs:
          parameters:
            cache_rewards:
              componentInputParameter: cache_rewards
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
        taskInfo:
          name: tune-policy
  inputDefinitions:
    parameters:
      cache_rewards:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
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
  outputDefinitions:
    parameters:
      uri:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
