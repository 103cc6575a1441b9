"""The gateway: serves gRPC and HTTP, and takes each request to a replica.

deployment.py     the Serve deployment, which opens the sockets and shuts down in order
app.py            builds the parts below
api/              protocols: gRPC, HTTP, OpenAI's dialect and the console
inference/        generation. `inference/pipeline.py` is a request's whole path
management/       every other verb, from push to creating a tenant
telemetry/        metrics, traces and the log of requests
routing/          queueing, calling replicas, and failover
access/           API keys, model names, rate limits and metering
request.py        what an API's parser gives the pipeline
events.py         what the pipeline gives an API's renderer
errors.py         hides unexpected errors from callers
time_slicing.py   shares the event loop between tenants
"""
