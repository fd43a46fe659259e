"""Where artifacts, checkpoints and inputs live: a local folder or S3."""
