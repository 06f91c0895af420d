"""What every op needs from the host: the card, Triton, launching and scratch memory."""
