"""One file a stage: read artifacts, call the core, write an artifact."""
