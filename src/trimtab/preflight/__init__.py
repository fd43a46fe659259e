"""All that happens before weights load: the plan, checks, advice and the memory estimate."""
