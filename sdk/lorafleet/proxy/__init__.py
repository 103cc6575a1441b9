"""`lorafleet proxy`: a fleet in the guise of the vLLM server that a trainer expects.

server.py         starts it, on loopback
guard.py          keeps web pages out, and renders errors
control.py        the routes that load adapters, pause, and describe the server
sampling.py       the routes that generate
token_route.py    translates vLLM's `/inference/v1/generate` to and from a completion
sampling_mask.py  adds each token's candidates to that route's reply
policies.py       which version each of the trainer's names stands for
gateway.py        the calls to the fleet's HTTP API
"""
