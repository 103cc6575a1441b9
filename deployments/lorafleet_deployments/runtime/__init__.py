"""What every deployment's process needs: logs, tracing, async streams and subprocesses."""
