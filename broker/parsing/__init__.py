"""What users and data libraries write, read as what it means."""
