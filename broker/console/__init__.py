"""What both commands share: options, logs, one-line errors, and the host's disks and proxies."""
