"""The gateway's sockets and protocols: gRPC, HTTP, its dialects and the console."""
