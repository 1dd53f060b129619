"""The gRPC server, which carries out the pool's decisions."""
