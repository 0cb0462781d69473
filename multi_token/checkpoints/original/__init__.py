"""Everything specific to checkpoints of sshh12/multi_token."""
