"""What kept steps answer afterwards: other gammas, the Markov check, any policy's values."""
