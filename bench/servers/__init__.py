"""What runs in the processes that are measured. All but the bare route serve the one environment in `tally`."""
