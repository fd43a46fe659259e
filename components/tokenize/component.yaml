# PIPELINE DEFINITION
# Name: tokenize
# Description: Read, check, split and tokenise the data into Parquet.
# Inputs:
#    config: str
#    execution: str
#    label: str [Default: '']
# Outputs:
#    uri: str
components:
  comp-tokenize:
    executorLabel: exec-tokenize
    inputDefinitions:
      parameters:
        config:
          parameterType: STRING
        execution:
          parameterType: STRING
        label:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        uri:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-tokenize:
      container:
        args:
        - --config
        - '{{$.inputs.parameters[''config'']}}'
        - --execution
        - '{{$.inputs.parameters[''execution'']}}'
        - --uri
        - '{{$.outputs.parameters[''uri''].output_file}}'
        - label
        - '{{$.inputs.parameters[''label'']}}'
        command:
        - trimtab
        - step
        - stage
        - tokenize
        image: trimtab:0.2.0
pipelineInfo:
  name: tokenize
root:
  dag:
    outputs:
      parameters:
        uri:
          valueFromParameter:
            outputParameterKey: uri
            producerSubtask: tokenize
    tasks:
      tokenize:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-tokenize
        inputs:
          parameters:
            config:
              componentInputParameter: config
            execution:
              componentInputParameter: execution
            label:
              componentInputParameter: label
        taskInfo:
          name: tokenize
  inputDefinitions:
    parameters:
      config:
        parameterType: STRING
      execution:
        parameterType: STRING
      label:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      uri:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
