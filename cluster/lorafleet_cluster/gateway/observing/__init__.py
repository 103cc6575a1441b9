"""What a gateway shows of its work: metrics, traces and a line for each request."""
