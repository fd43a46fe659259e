# PIPELINE DEFINITION
# Name: start
# Description: Pin the inputs, open the MLflow run, and say whether a stage has work to do.
# Inputs:
#    config: str
#    execution: str
#    overrides: str [Default: '']
#    until: str [Default: '']
# Outputs:
#    pending: bool
components:
  comp-start:
    executorLabel: exec-start
    inputDefinitions:
      parameters:
        config:
          parameterType: STRING
        execution:
          parameterType: STRING
        overrides:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        until:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        pending:
          parameterType: BOOLEAN
deploymentSpec:
  executors:
    exec-start:
      container:
        args:
        - --config
        - '{{$.inputs.parameters[''config'']}}'
        - --execution
        - '{{$.inputs.parameters[''execution'']}}'
        - --pending
        - '{{$.outputs.parameters[''pending''].output_file}}'
        - --overrides
        - '{{$.inputs.parameters[''overrides'']}}'
        - --until
        - '{{$.inputs.parameters[''until'']}}'
        command:
        - trimtab
        - step
        - start
        image: trimtab:0.2.0
pipelineInfo:
  name: start
root:
  dag:
    outputs:
      parameters:
        pending:
          valueFromParameter:
            outputParameterKey: pending
            producerSubtask: start
    tasks:
      start:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-start
        inputs:
          parameters:
            config:
              componentInputParameter: config
            execution:
              componentInputParameter: execution
            overrides:
              componentInputParameter: overrides
            until:
              componentInputParameter: until
        taskInfo:
          name: start
  inputDefinitions:
    parameters:
      config:
        parameterType: STRING
      execution:
        parameterType: STRING
      overrides:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      until:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      pending:
        parameterType: BOOLEAN
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
