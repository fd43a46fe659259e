"""What happens inside one step of the pipeline: start, run a stage, retry, finish."""
