"""What both commands share: options, logs, listening sockets and one-line errors."""
