"""The work of the commands that do not run the pipeline."""
