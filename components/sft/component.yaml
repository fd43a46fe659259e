# PIPELINE DEFINITION
# Name: sft
# Description: Fine-tune the model on demonstrations. The result stands in for it in later stages.
# Inputs:
#    config: str
#    execution: str
# Outputs:
#    uri: str
components:
  comp-sft:
    executorLabel: exec-sft
    inputDefinitions:
      parameters:
        config:
          parameterType: STRING
        execution:
          parameterType: STRING
    outputDefinitions:
      parameters:
        uri:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-sft:
      container:
        args:
        - --config
        - '{{$.inputs.parameters[''config'']}}'
        - --execution
        - '{{$.inputs.parameters[''execution'']}}'
        - --uri
        - '{{$.outputs.parameters[''uri''].output_file}}'
        command:
        - trimtab
        - step
        - stage
        - sft
        image: trimtab:0.2.0
pipelineInfo:
  name: sft
root:
  dag:
    outputs:
      parameters:
        uri:
          valueFromParameter:
            outputParameterKey: uri
            producerSubtask: sft
    tasks:
      sft:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-sft
        inputs:
          parameters:
            config:
              componentInputParameter: config
            execution:
              componentInputParameter: execution
        taskInfo:
          name: sft
  inputDefinitions:
    parameters:
      config:
        parameterType: STRING
      execution:
        parameterType: STRING
  outputDefinitions:
    parameters:
      uri:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
