# Learn each night from what users thought of the served model's answers. app.py plays those users.
# Every key is in docs/config.md. Relative paths start at this file's folder.
name: sums-bot
model: HuggingFaceTB/SmolLM2-135M-Instruct
start: champion # train on the new rows, and go on from the model that is serving

data:
  feedback:
    - feedback.jsonl # from before there were traces
    - {traces: sums-bot, assessment: thumbs}
policy: {method: kto, epochs: 1, batch_size: 8, learning_rate: 1.0e-5} # a small step each night
evaluate:
  judge: {function: "rule.py:passes"} # without one, a reward model learns from the thumbs to be the referee
  suites: # what must not get worse, whatever the thumbs say
    sums: {prompts: suite.jsonl, scorer: {function: "rule.py:passes"}}
  samples: 32
promote: {samples: 96, max_samples: 384, allow_length_lead: true} # the rule asks for brevity
retention: {days: 14} # older snapshots go, with all that quotes them

# These are small, so that a night takes minutes on a CPU.
generation: {max_new_tokens: 16}
monitor: {checks: 0}
