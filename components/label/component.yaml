# PIPELINE DEFINITION
# Name: label
# Description: Make model-labelled comparisons: sample the base model, and let a scorer pick the best of k.
# Inputs:
#    config: str
#    execution: str
#    sft: str [Default: '']
# Outputs:
#    uri: str
components:
  comp-label:
    executorLabel: exec-label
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
    outputDefinitions:
      parameters:
        uri:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-label:
      container:
        args:
        - --config
        - '{{$.inputs.parameters[''config'']}}'
        - --execution
        - '{{$.inputs.parameters[''execution'']}}'
        - --uri
        - '{{$.outputs.parameters[''uri''].output_file}}'
        - sft
        - '{{$.inputs.parameters[''sft'']}}'
        command:
        - trimtab
        - step
        - stage
        - label
        image: trimtab:0.2.0
pipelineInfo:
  name: label
root:
  dag:
    outputs:
      parameters:
        uri:
          valueFromParameter:
            outputParameterKey: uri
            producerSubtask: label
    tasks:
      label:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-label
        inputs:
          parameters:
            config:
              componentInputParameter: config
            execution:
              componentInputParameter: execution
            sft:
              componentInputParameter: sft
        taskInfo:
          name: label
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
  outputDefinitions:
    parameters:
      uri:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
