"""What a gateway shows of its work: metrics, traces and a log line for each request."""
