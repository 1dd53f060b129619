"""The I/O around `broker.core`: gRPC, signals, the clock, the state folder and the launchers."""
