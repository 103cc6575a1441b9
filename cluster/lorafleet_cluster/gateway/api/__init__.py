"""The gateway's sockets and protocols: gRPC, HTTP, the OpenAI dialect and the console."""
