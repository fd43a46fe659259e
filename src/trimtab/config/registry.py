"""The methods, scorers and samplers that a config can name. To add one, add its line: see docs/extending.md.

Each is named by a string, as an entry point is, so that this package imports nothing above itself.
"""

METHODS = {  # the first is the default
    "ppo": "trimtab.methods.ppo:PPOSettings",
    "rloo": "trimtab.methods.rloo:RLOOSettings",
    "grpo": "trimtab.methods.grpo:GRPOSettings",
    "ilql": "trimtab.methods.ilql:ILQLSettings",
    "dpg": "trimtab.methods.dpg.config:DPGConfig",
    "dpo": "trimtab.methods.dpo:DPOSettings",
    "kto": "trimtab.methods.kto:KTOSettings",
    "distill": "trimtab.methods.distill.config:DistillConfig",
}
SCORERS = {
    "classifier": "trimtab.scorers.learned:ClassifierSpec",
    "reward_model": "trimtab.scorers.learned:RewardModelSpec",
    "similarity": "trimtab.scorers.learned:SimilaritySpec",
    "contains": "trimtab.scorers.rules:ContainsSpec",
    "function": "trimtab.scorers.function:FunctionSpec",
    "regex": "trimtab.scorers.rules:RegexSpec",
    "answer": "trimtab.scorers.answer:AnswerSpec",
    "length": "trimtab.scorers.rules:LengthSpec",
    "http": "trimtab.scorers.http:HttpSpec",
    "llm": "trimtab.scorers.llm:LlmSpec",
    "sum": "trimtab.scorers.weighted_sum:SumSpec",
}
SAMPLERS = {"builtin": "trimtab.sampling.builtin:BuiltinSampler", "vllm": "trimtab.sampling.vllm.sampler:VllmSampler"}
# A saved policy whose settings hold one of these keys is loaded as that class.
POLICIES = {"steering": "trimtab.methods.ilql.steering:SteeredPolicy"}
