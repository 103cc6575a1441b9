"""Management over REST: the verbs of `management/`, with JSON in place of protobuf.

routes.py      each verb's method and path
endpoint.py    turns a request into a verb's arguments, and its result into a reply
transfers.py   the two verbs whose bodies are files: push and pull
openapi.py     describes them all
"""
