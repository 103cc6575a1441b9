"""The gRPC server and its services. Only this part of the server uses protobuf."""
