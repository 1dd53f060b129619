"""`make chaos`: rollouts of the counting environment under seeded faults."""
