"""The ledger environment."""
