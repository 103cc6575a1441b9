"""What a deployment tells its operator: the log, traces, and where its time goes."""
