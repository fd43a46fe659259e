# PIPELINE DEFINITION
# Name: cache-rewards
# Description: Store per-token rewards for the corpus.
# Inputs:
#    config: str
#    execution: str
#    normalize: str [Default: '']
#    tokenize: str [Default: '']
# Outputs:
#    uri: str
components:
  comp-cache-rewards:
    executorLabel: exec-cache-rewards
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
    exec-cache-rewards:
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
        command:
        - trimtab
        - step
        - stage
        - cache-rewards
        image: trimtab:0.2.0
pipelineInfo:
  name: cache-rewards
root:
  dag:
    outputs:
      parameters:
        uri:
          valueFromParameter:
            outputParameterKey: uri
            producerSubtask: cache-rewards
    tasks:
      cache-rewards:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-cache-rewards
        inputs:
          parameters:
            config:
              componentInputParameter: config
            execution:
              componentInputParameter: execution
            normalize:
              componentInputParameter: normalize
            tokenize:
              componentInputParameter: tokenize
        taskInfo:
          name: cache-rewards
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
