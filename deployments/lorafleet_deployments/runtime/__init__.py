"""What every deployment's process needs: logs, tracing, async streams, subprocesses and its identity."""
