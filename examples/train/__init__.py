"""`make train`: TRL's GRPO teaches a toy model through a facade and a broker. README.md describes it."""
