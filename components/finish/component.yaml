# PIPELINE DEFINITION
# Name: finish
# Description: Write the report and close the MLflow run, however the other steps ended.
# Inputs:
#    config: str
#    execution: str
# Outputs:
#    metrics: system.Metrics
#    outcome: str
#    report: system.HTML
#    verdict: str
components:
  comp-finish:
    executorLabel: exec-finish
    inputDefinitions:
      parameters:
        config:
          parameterType: STRING
        execution:
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
      parameters:
        outcome:
          parameterType: STRING
        verdict:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-finish:
      container:
        args:
        - --config
        - '{{$.inputs.parameters[''config'']}}'
        - --execution
        - '{{$.inputs.parameters[''execution'']}}'
        - --report
        - '{{$.outputs.artifacts[''report''].path}}'
        - --metrics
        - '{{$.outputs.artifacts[''metrics''].path}}'
        - --verdict
        - '{{$.outputs.parameters[''verdict''].output_file}}'
        - --outcome
        - '{{$.outputs.parameters[''outcome''].output_file}}'
        - --executor-input
        - '{{$}}'
        command:
        - trimtab
        - step
        - finish
        image: trimtab:0.2.0
pipelineInfo:
  name: finish
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: finish
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: finish
      parameters:
        outcome:
          valueFromParameter:
            outputParameterKey: outcome
            producerSubtask: finish
        verdict:
          valueFromParameter:
            outputParameterKey: verdict
            producerSubtask: finish
    tasks:
      finish:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-finish
        inputs:
          parameters:
            config:
              componentInputParameter: config
            execution:
              componentInputParameter: execution
        taskInfo:
          name: finish
  inputDefinitions:
    parameters:
      config:
        parameterType: STRING
      execution:
        parameterType: STRING
  outputDefinitions:
    artifacts:
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
      report:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
    parameters:
      outcome:
        parameterType: STRING
      verdict:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
