"""What is made of old rollouts for the next run: the tasks to train on, and chat data."""
