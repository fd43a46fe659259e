# PIPELINE DEFINITION
# Name: trimtab
# Description: Tune a language model to a reward.
# Inputs:
#    config: str
#    overrides: str [Default: '']
#    until: str [Default: '']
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
  comp-condition-1:
    dag:
      tasks:
        cache-rewards:
          cachingOptions: {}
          componentRef:
            name: comp-cache-rewards
          dependentTasks:
          - label
          - normalize
          - sft
          - tokenize
          - train-reward
          inputs:
            parameters:
              config:
                componentInputParameter: pipelinechannel--config
              execution:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              normalize:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: normalize
              tokenize:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: tokenize
          taskInfo:
            name: cache-rewards
        evaluate:
          cachingOptions: {}
          componentRef:
            name: comp-evaluate
          dependentTasks:
          - cache-rewards
          - label
          - normalize
          - sft
          - tokenize
          - train-reward
          - tune-policy
          inputs:
            parameters:
              config:
                componentInputParameter: pipelinechannel--config
              execution:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              normalize:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: normalize
              sft:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: sft
              tokenize:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: tokenize
              tune_policy:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: tune-policy
          taskInfo:
            name: evaluate
        label:
          cachingOptions: {}
          componentRef:
            name: comp-label
          dependentTasks:
          - sft
          inputs:
            parameters:
              config:
                componentInputParameter: pipelinechannel--config
              execution:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              sft:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: sft
          taskInfo:
            name: label
        normalize:
          cachingOptions: {}
          componentRef:
            name: comp-normalize
          dependentTasks:
          - label
          - sft
          - tokenize
          - train-reward
          inputs:
            parameters:
              config:
                componentInputParameter: pipelinechannel--config
              execution:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              sft:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: sft
              tokenize:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: tokenize
              train_reward:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: train-reward
          taskInfo:
            name: normalize
        promote:
          cachingOptions: {}
          componentRef:
            name: comp-promote
          dependentTasks:
          - cache-rewards
          - evaluate
          - label
          - normalize
          - sft
          - tokenize
          - train-reward
          - tune-policy
          inputs:
            parameters:
              config:
                componentInputParameter: pipelinechannel--config
              evaluate:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: evaluate
              execution:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              normalize:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: normalize
              sft:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: sft
              tokenize:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: tokenize
              train_reward:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: train-reward
              tune_policy:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: tune-policy
          taskInfo:
            name: promote
        sft:
          cachingOptions: {}
          componentRef:
            name: comp-sft
          inputs:
            parameters:
              config:
                componentInputParameter: pipelinechannel--config
              execution:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
          taskInfo:
            name: sft
        tokenize:
          cachingOptions: {}
          componentRef:
            name: comp-tokenize
          dependentTasks:
          - label
          - sft
          inputs:
            parameters:
              config:
                componentInputParameter: pipelinechannel--config
              execution:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              label:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: label
          taskInfo:
            name: tokenize
        train-reward:
          cachingOptions: {}
          componentRef:
            name: comp-train-reward
          dependentTasks:
          - label
          - sft
          - tokenize
          inputs:
            parameters:
              config:
                componentInputParameter: pipelinechannel--config
              execution:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              sft:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: sft
              tokenize:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: tokenize
          taskInfo:
            name: train-reward
        tune-policy:
          cachingOptions: {}
          componentRef:
            name: comp-tune-policy
          dependentTasks:
          - cache-rewards
          - label
          - normalize
          - sft
          - tokenize
          - train-reward
          inputs:
            parameters:
              cache_rewards:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: cache-rewards
              config:
                componentInputParameter: pipelinechannel--config
              execution:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              normalize:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: normalize
              sft:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: sft
              tokenize:
                taskOutputParameter:
                  outputParameterKey: uri
                  producerTask: tokenize
          taskInfo:
            name: tune-policy
    inputDefinitions:
      parameters:
        pipelinechannel--config:
          parameterType: STRING
        pipelinechannel--pending:
          parameterType: BOOLEAN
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
  comp-exit-handler-1:
    dag:
      tasks:
        stages:
          cachingOptions: {}
          componentRef:
            name: comp-stages
          dependentTasks:
          - start
          inputs:
            parameters:
              config:
                componentInputParameter: pipelinechannel--config
              pending:
                taskOutputParameter:
                  outputParameterKey: pending
                  producerTask: start
          taskInfo:
            name: stages
        start:
          cachingOptions: {}
          componentRef:
            name: comp-start
          inputs:
            parameters:
              config:
                componentInputParameter: pipelinechannel--config
              execution:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              overrides:
                componentInputParameter: pipelinechannel--overrides
              until:
                componentInputParameter: pipelinechannel--until
          taskInfo:
            name: start
    inputDefinitions:
      parameters:
        pipelinechannel--config:
          parameterType: STRING
        pipelinechannel--overrides:
          parameterType: STRING
        pipelinechannel--until:
          parameterType: STRING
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
  comp-promote:
    executorLabel: exec-promote
    inputDefinitions:
      parameters:
        config:
          parameterType: STRING
        evaluate:
          defaultValue: ''
          isOptional: true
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
        train_reward:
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
  comp-stages:
    dag:
      tasks:
        condition-1:
          componentRef:
            name: comp-condition-1
          inputs:
            parameters:
              pipelinechannel--config:
                componentInputParameter: config
              pipelinechannel--pending:
                componentInputParameter: pending
          taskInfo:
            name: something is new
          triggerPolicy:
            condition: inputs.parameter_values['pipelinechannel--pending'] == true
    inputDefinitions:
      parameters:
        config:
          parameterType: STRING
        pending:
          parameterType: BOOLEAN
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
    exec-promote:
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
        - normalize
        - '{{$.inputs.parameters[''normalize'']}}'
        - tune-policy
        - '{{$.inputs.parameters[''tune_policy'']}}'
        - evaluate
        - '{{$.inputs.parameters[''evaluate'']}}'
        - sft
        - '{{$.inputs.parameters[''sft'']}}'
        command:
        - trimtab
        - step
        - stage
        - promote
        image: trimtab:0.2.0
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
  description: Tune a language model to a reward.
  name: trimtab
root:
  dag:
    tasks:
      exit-handler-1:
        componentRef:
          name: comp-exit-handler-1
        inputs:
          parameters:
            pipelinechannel--config:
              componentInputParameter: config
            pipelinechannel--overrides:
              componentInputParameter: overrides
            pipelinechannel--until:
              componentInputParameter: until
        taskInfo:
          name: run
      finish:
        cachingOptions: {}
        componentRef:
          name: comp-finish
        dependentTasks:
        - exit-handler-1
        inputs:
          parameters:
            config:
              componentInputParameter: config
            execution:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
        taskInfo:
          name: finish
        triggerPolicy:
          strategy: ALL_UPSTREAM_TASKS_COMPLETED
  inputDefinitions:
    parameters:
      config:
        parameterType: STRING
      overrides:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      until:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
