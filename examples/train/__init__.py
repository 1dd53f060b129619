"""`make train`: TRL's GRPO teaches a toy model through a facade and a broker. docs/training.md describes it."""
